"""This host's cores and memory, as far as the job may use them, and how its ranks share them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_CGROUPS = Path("/sys/fs/cgroup")


class Seat(NamedTuple):
    """A rank's place on its host."""

    local_rank: int
    local_size: int
    #: Its share of the host's cores.
    cores: int


def guess_seat(local_rank: int, local_size: int) -> Seat:
    """By the launcher's word, before the ranks have met."""
    return Seat(local_rank, local_size, max(1, len(usable_cores()) // local_size))


def take_seat(rank: int, neighbours: Mapping[int, frozenset[int]]) -> Seat:
    """A launcher may have bound each rank to its own cores already."""
    own = neighbours[rank]
    sharing = sum(not own.isdisjoint(cores) for cores in neighbours.values())
    return Seat(sorted(neighbours).index(rank), len(neighbours), max(1, len(own) // sharing))


def usable_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def usable_memory() -> int:
    """The host's memory in bytes, or the limit that a container or batch system has set."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _limit_files():
        try:
            limits.append(int(file.read_text()))
        except (OSError, ValueError):  # absent, or "max"
            continue
    return min(limits)


def _limit_files() -> list[Path]:
    """Where this process's control groups, of version 1 or 2, and their ancestors keep a memory limit."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    files = []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            files += [_CGROUPS / controllers / folder / name for folder in (own, *own.parents)]
    return files
