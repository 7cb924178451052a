"""Text for the terminal."""

from ._ranks import leads


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out, since names come from users' files."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def say(text: str = "") -> None:
    """Print a line, on the first rank only."""
    if leads():
        print(printable(text), flush=True)
