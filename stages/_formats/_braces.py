"""Patterns such as `shard-{000..009}.tar` and `{train,extra}.tar`, expanded as a shell does."""

import re
from collections.abc import Iterable, Iterator

_GROUP = re.compile(r"\{(?:([0-9]+)\.\.([0-9]+)|([^{}]*,[^{}]*))\}")


def expand_braces(pattern: str) -> Iterator[str]:
    """Lazily, so that a mistyped range ends at its first missing file."""
    if (group := _GROUP.search(pattern)) is None:
        yield pattern
        return
    first, last, words = group.groups()
    for choice in words.split(",") if words else _numbers(first, last):
        yield from expand_braces(pattern[: group.start()] + choice + pattern[group.end() :])


def _numbers(first: str, last: str) -> Iterable[str]:
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    step = 1 if int(first) <= int(last) else -1
    return (str(number).zfill(width) for number in range(int(first), int(last) + step, step))
