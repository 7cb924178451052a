"""Where a file's key ends. WebDataset says at its first dot, but exported sets have keys such as `take_1.5`.

An extension such as `seg.png` comes back from sample to sample. The rest of a key does not.
"""

import re
from collections import Counter, defaultdict
from typing import TypeAlias

CLASS_EXTENSIONS = ("cls", "cls2", "class")
#: A key and an extension.
Name: TypeAlias = tuple[str, str]

#: More shared extensions than this are numbers that several keys have, as in `cat.48.jpg` and `dog.48.jpg`.
_MOST_SHARED = 100
_NUMBERED = re.compile(r"(?:^|\.)[0-9]|[0-9]{3}")


def with_dotted_keys(names: list[Name]) -> list[Name]:
    """`names`, which were parted at their first dots, with each key at its whole length."""
    while longer := _longer_keys(names):
        moved = ((f"{key}.{ending.partition('.')[0]}", ending.partition(".")[2]) for key, ending in names)
        names = [
            new if new[0] in longer and _inner(old[1]) else old for old, new in zip(names, moved, strict=True)
        ]
    return names


def _inner(ending: str) -> str:
    """What stands before the part that tells how to decode a member: `seg` in `seg.png.gz`."""
    return ending.lower().removesuffix(".gz").rpartition(".")[0]


def _longer_keys(names: list[Name]) -> set[str]:
    """The keys that are one piece longer than they were taken to be."""
    groups: defaultdict[Name, set[str]] = defaultdict(set)
    for key, ending in names:
        if _inner(ending):
            groups[key, ending.partition(".")[0]].add(ending.lower())
    if not groups:
        return set()
    keys = len({key for key, _ in names})
    counts = Counter(
        ending for _, ending in {(key, x) for (key, _), endings in groups.items() for x in endings}
    )
    shared = {ending for ending, count in counts.items() if count >= max(2, keys / 2)}
    shared = shared if len(shared) <= _MOST_SHARED else set()
    #: The members that make a key a sample in itself.
    own: defaultdict[str, set[str]] = defaultdict(set)
    for key, ending in names:
        if ending.lower() in shared or not _inner(ending):
            own[key].add(ending.lower())

    def is_sample(key: str, endings: set[str]) -> bool:
        rest = {ending.partition(".")[2] for ending in endings}
        is_numbered = any(_NUMBERED.search(_inner(ending)) for ending in endings)
        if not shared.isdisjoint(endings):  # as when each key ends in `.5`
            has_class = len(rest) > 1 and not rest.isdisjoint(CLASS_EXTENSIONS)
            return is_numbered and has_class and all(map(_inner, own[key]))
        if own[key]:  # `7.png` and `7.1.png`, but not `7.png` and the rare `7.seg.png`
            return own[key] <= rest and (is_numbered or (keys > 1 and len(rest) > 1))
        return is_numbered or keys > 1

    return {f"{key}.{piece}" for (key, piece), endings in groups.items() if is_sample(key, endings)}
