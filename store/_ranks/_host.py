"""This host's cores and memory, as far as the job may use them, and how its ranks share them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_CGROUPS = Path("/sys/fs/cgroup")
_MPICH_FILES = "/dev/shm/mpich_"


class Seat(NamedTuple):
    """A rank's place on its host."""

    local_rank: int
    local_size: int
    #: Its share of the host's cores.
    cores: int


def take_seat(world: "Intracomm") -> Seat:
    """All ranks call this together, once MPI has started."""
    host, own_cores = on_this_host(world), usable_cores()
    # A launcher may have bound each rank to its own cores already.
    sharing = sum(not own_cores.isdisjoint(cores) for cores in host.allgather(own_cores))
    seat = Seat(host.rank, host.size, max(1, len(own_cores) // sharing))
    _unlink_mpich_files(host)
    host.Free()
    return seat


def on_this_host(comm: "Intracomm") -> "Intracomm":
    from mpi4py import MPI

    return MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank))


def _unlink_mpich_files(host: "Intracomm") -> None:
    """MPICH removes its shared memory only when it is finalized, so each killed job would leave some.

    A file that all the host's ranks have mapped needs no name, and without one it goes with the last of them.
    """
    mapped: set[str] = set()
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        mapped = {line.split(maxsplit=5)[-1] for line in lines if _MPICH_FILES in line}
    for file in mapped.intersection(*host.allgather(mapped)):
        with suppress(OSError):  # another rank was first
            Path(file).unlink()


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
