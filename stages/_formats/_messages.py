"""Users' paths and names in messages: quoted, with control characters escaped."""

from collections.abc import Iterable
from pathlib import Path

_MOST_NAMES_SHOWN = 30


def quoted(path: str | Path) -> str:
    return repr(str(path))


def listed(names: Iterable[str]) -> str:
    shown = list(map(repr, names))
    rest = len(shown) - _MOST_NAMES_SHOWN
    return ", ".join(shown[:_MOST_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")
