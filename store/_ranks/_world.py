"""Which ranks this process belongs to: those that a launcher started, or those of a process group."""

import os
import socket
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, TypeVar

from torch import distributed

from . import _launch
from ._comm import Engine
from ._gloo import Gloo
from ._group import Group, Job, Ranks, group_of
from ._host import Seat, guess_seat
from ._once import Once
from ._rendezvous import Roster, assemble, launchers_store

T = TypeVar("T")

#: For each default group of torch's, the groups made from it or from its parts, by their ranks there.
_of_torch: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Group]] = weakref.WeakKeyDictionary()
#: Default groups that say nothing of the job: a trainer's own, and that of the parent of a fork.
_ignored: weakref.WeakSet[Any] = weakref.WeakSet()


def world() -> Ranks:
    """All the processes that `mpiexec`, `srun` or `torchrun` started, or else just this one.

    With no launcher, those of torch.distributed count, from when it is initialised.
    """
    launched, default = _launched(), _default_group()
    if default is None or (default.rank(), default.size()) == (launched.rank, launched.size):
        return launched.ranks
    # A script may start torch.distributed on only some of the launcher's ranks, or have each spawn more.
    stands = launched.once or (launched.job.has_met and default.size() <= launched.size)
    return launched.ranks if stands else _group_from(default, launched).ranks


def as_ranks(given: Any) -> Ranks:
    """What `ranks=` stands for. All the ranks of a process group or mesh call this together."""
    if given is None or isinstance(given, Ranks):
        return given or world()
    if type(given).__name__ == "DeviceMesh":
        if given.ndim != 1:
            raise ValueError(
                f"ranks= is a mesh of {given.ndim} dimensions, and only one can share the batches. Pass the "
                'data-parallel one, as in mesh["dp"].'
            )
        given = given.get_group()
    if not isinstance(given, distributed.ProcessGroup):
        raise TypeError(
            f"ranks={given!r} is no group that this process belongs to. Pass a torch.distributed group, a "
            "DeviceMesh of one dimension, or what world() gives."
        )
    everyone = group_of(world())
    if given.size() == everyone.size and all(
        everyone.meetings.meet("taking a process group", given.rank() == everyone.rank)
    ):
        return everyone.ranks
    group = _group_from(given, everyone)
    everyone.adopt(("members", *distributed.get_process_group_ranks(given)), group)
    return group.ranks


def once_per_job(function: Callable[..., T], *arguments: Hashable) -> T:
    """`function(*arguments)`. Under MPI, rank 0 works it out for all that ask. Any rank may ask alone.

    The function stands at the top of a module, and its arguments and result can be pickled.
    """
    once = _launched().once
    result: T = function(*arguments) if once is None else once(function, arguments)
    return result


def ignore_default_group() -> None:
    if (default := _default_group()) is not None:
        _ignored.add(default)


def _default_group() -> Any:
    running = distributed.is_available() and distributed.is_initialized()
    return distributed.group.WORLD if running and distributed.group.WORLD not in _ignored else None


def _group_from(process_group: Any, outer: Group) -> Group:
    members = tuple(distributed.get_process_group_ranks(process_group))
    known = _of_torch.setdefault(distributed.group.WORLD, {})
    if members not in known:
        on_host = (int(os.environ.get(x, y)) for x, y in (("LOCAL_RANK", 0), ("LOCAL_WORLD_SIZE", 1)))
        seat = outer.job.seat if outer.size >= max(2, len(members)) else guess_seat(*on_host)
        engine = Gloo(process_group.rank(), len(members), partial(_assemble_in, weakref.ref(process_group)))
        known[members] = Group.of_all(Job(engine if len(members) > 1 else None, seat))
    return known[members]


def _assemble_in(reference: Callable[[], Any]) -> Roster:
    if (group := reference()) is None:
        raise RuntimeError("these ranks' process group has been destroyed. Call world() again.")
    board = inner = group.get_group_store()
    while hasattr(inner, "underlying_store"):
        inner = inner.underlying_store
    board = distributed.PrefixStore("headrace", board)  # type: ignore[attr-defined]
    return assemble(board, group.rank(), group.size(), getattr(inner, "host", socket.gethostname()))


def _assemble_at(place: _launch.Place) -> Roster:
    serves = place.unserved and place.rank == 0
    board = launchers_store(place.host, place.port, place.rank, serves=serves, nearby=place.nearby)
    name = f"headrace/{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}" * place.unserved
    board = distributed.PrefixStore(name or "headrace", board)  # type: ignore[attr-defined]
    return assemble(board, place.rank, place.size, place.host)


@cache
def _launched() -> Group:
    """The ranks that a launcher has started. Under MPI they all call this together."""
    # Under `srun torchrun`, Slurm's variables describe the hosts and not the ranks.
    if place := _launch.torchrun_place():
        return _without_mpi(place if _launch.claim("TORCHRUN") else None)
    place, size = _launch.srun_place(), _launch.mpi_size()
    wants_mpi = size is None or size > 1 or "mpi4py.MPI" in sys.modules
    if os.environ.get("HEADRACE_MPI") == "0" or not (wants_mpi or (place and place.size > 1)):
        return _without_mpi(None)
    if (size != 0 or place) and not _launch.claim("MPI"):
        return _without_mpi(None)
    if not wants_mpi or (engine := _start_mpi(size, place)) is None:
        return _without_mpi(place)
    _launch.claim("MPI")
    group = Group.of_all(Job(engine, Seat(0, 1, 1), limits_threads=True))
    group.join()
    assert group.post is not None
    group.once = Once(group.post, group.meetings)
    return group


def _without_mpi(place: _launch.Place | None) -> Group:
    if place is None or place.size == 1:
        return Group.of_all(Job(None, guess_seat(0, 1)))
    engine = Gloo(place.rank, place.size, partial(_assemble_at, place))
    return Group.of_all(Job(engine, guess_seat(place.local_rank, place.local_size), limits_threads=True))


def _start_mpi(size: int | None, under_srun: _launch.Place | None) -> Engine | None:
    """None if this process is alone, or if it is one of `srun`'s and MPI does not join them."""
    try:
        from . import _mpi
    except (ImportError, RuntimeError) as error:
        if under_srun:
            return None
        raise RuntimeError(
            "this process was started as one of several ranks, but MPI could not be loaded. On a cluster, "
            "load its MPI module and install Headrace with its 'mpi' extra; elsewhere, with its 'mpich' "
            "extra. Or start the script with torchrun."
        ) from error
    if (engine := _mpi.start()) is None and not under_srun and size is not None and size > 1:
        raise RuntimeError(
            f"the launcher started {size} ranks, but {_mpi.vendor()} sees only this one, so each would train "
            "alone. Use the mpiexec that belongs to that library. To do without MPI, set HEADRACE_MPI=0."
        )
    return engine


def _forget_parent() -> None:
    """A forked child is not a rank."""
    _launched.cache_clear()
    ignore_default_group()


os.register_at_fork(after_in_child=_forget_parent)
