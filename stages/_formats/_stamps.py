"""What tells one launch whether storage still holds what another launch read.

A class that reads from storage has a method `cache_facts`, or holds an object that has one. It returns all
that decides what the class reads, with a `Survey` for the storage itself.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_FILES_PER_CALL = 1024
#: On a network's file system, each look is a round trip.
LOOKS_AT_ONCE = 16


class Stamp(NamedTuple):
    #: It differs once the stored bytes do.
    mark: str
    #: For how many seconds more a write might leave it as it is, since clocks move in steps.
    unsettled: float = 0


class Survey(NamedTuple):
    """Looks that may take long, so one rank of each host makes them."""

    place: str
    stamps: Callable[[], Iterable[Stamp]]


def state_without(value: object, *names: str) -> dict[str, object]:
    """For `cache_facts`: its attributes, less those that reading fills in or that follow from the others."""
    return {name: each for name, each in vars(value).items() if name not in names}


def file_stamp(path: str) -> Stamp:
    """With ctime, which no tool can set back. Without the inode, which some mounts invent."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would take three times as long)
    except (OSError, ValueError):  # Reading it will say what is wrong.
        return Stamp(f"{path!r} is absent")
    step = 0.02 if status.st_ctime_ns % 10**9 else 2
    mark = f"{path!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Stamp(mark, min(step, status.st_ctime + step - time.time()))


def file_stamps(path_of: Callable[[int], str], count: int) -> Iterator[Stamp]:
    def some(first: int) -> list[Stamp]:
        return [file_stamp(path_of(at)) for at in range(first, min(first + _FILES_PER_CALL, count))]

    with ThreadPoolExecutor(LOOKS_AT_ONCE) as threads:
        for stamps in threads.map(some, range(0, count, _FILES_PER_CALL)):
            yield from stamps
