"""Text for the terminal."""

import sys

from ._ranks import leads


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out, since names come from users' files."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def show(text: str) -> None:
    """Print a line, with what the output cannot encode spelled out."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def say(text: str = "") -> None:
    """`show`, on the first rank only. Asking for the rank loads torch."""
    if leads():
        show(text)
