"""Text for the terminal."""


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out, since names come from users' files."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def say(text: str) -> None:
    print(printable(text), flush=True)
