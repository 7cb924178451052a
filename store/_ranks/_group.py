"""A group of ranks that share each batch."""

import os
from collections.abc import Callable, Hashable
from functools import cache, cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from ._collectives import Collectives, Peers
from ._endings import Ending
from ._host import Seat, on_this_host, take_seat, usable_cores
from ._launch import start_mpi, torch_place
from ._once import Once
from ._post import Post

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")

_ALONE = "alone"


class Ranks:
    """This process's place among those that share each batch. Get it from `world()`.

    A copy is the same object. A pickle stands for the same group of whichever process loads it.

    Attributes:
        rank: This process's number, from 0.
        size: How many processes there are.
        local_rank: This process's number among the job's processes on its host.
        local_size: How many of those there are.
        group: After `split`, the number of this process's group, from 0.
        groups: How many groups there are.
    """

    def __init__(self, inner: "Group") -> None:
        self._inner = inner
        self.rank, self.size = inner.rank, inner.size
        self.local_rank, self.local_size = inner.local_rank, inner.local_size
        self.group, self.groups = inner.group, inner.groups

    @property
    def alone(self) -> "Ranks":
        """A group of this process only, for loaders and trainers that the others have no part in."""
        return self._inner.alone.ranks

    def split(self, count: int, *, alike: bool = False) -> "Ranks":
        """This process's group, of `count` equal blocks of consecutive ranks. All ranks call this together.

        Each group mixes its number into the seeds of its loaders and trainers, unless `alike`.
        """
        return self._inner.split(count, alike).ranks

    def __repr__(self) -> str:
        group = f" in group {self.group} of {self.groups}" if self.groups > 1 else ""
        return f"<rank {self.rank} of {self.size}{group}>"

    def __copy__(self) -> "Ranks":
        return self

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._inner.lineage, self.size, repr(self))


def _unpickled(lineage: tuple[Hashable, ...], size: int, name: str) -> Ranks:
    """Only groups that exist are found, since forming one takes all ranks, and one may load alone."""
    group: Group | None = group_of(world())
    for key in lineage:
        group = group and group.formed(key)
    if group is None or group.size != size:
        raise ValueError(
            f"the pickle holds {name}, and this process, {world()}, is in no such group, so its share of "
            "each batch would be wrong. Load it in a job of the same size, after the same split, or pickle "
            "a loader that was made without ranks=."
        )
    return group.ranks


def group_of(ranks: Ranks) -> "Group":
    return ranks._inner


class Group:
    """The inside of a `Ranks`: the communicators through which its ranks talk."""

    def __init__(self, comm: "Intracomm | None", seat: Seat, ending: Ending | None = None) -> None:
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        self.group, self.groups = 0, 1
        self._seat = seat
        self.local_rank, self.local_size, self.cores = seat
        #: How the job ends, if it has several MPI ranks.
        self.ending = ending
        self._roll_call = roll_call = ending.roll_call if ending else None
        # Each actor has its own communicator, so that their operations need no common order.
        #: For the caller's thread: checks and agreements between phases.
        self.meetings = Collectives(comm and comm.Dup(), roll_call)
        #: For the caller's thread: gradients and metrics.
        self.training = Collectives(comm and comm.Dup(), roll_call)
        #: For the checkpoint writer.
        self.writing = Collectives(comm and comm.Dup(), roll_call)
        #: The group's ranks on this host.
        self.host = Collectives(comm and on_this_host(comm), roll_call)
        self.post = None if comm is None else Post(comm.Dup())
        if ending and self.post:
            ending.posts.append(self.post)
        self.from_torch = False
        self.once: Once | None = None
        #: The way to the other groups, if `split` made this one.
        self.peers: Peers | None = None
        self.alike = False
        #: The groups made of this one, kept because an MPI library has few communicators to give.
        self._parts: dict[Hashable, Group] = {}
        #: The keys that lead from the whole job to this group, each for `formed`.
        self.lineage: tuple[Hashable, ...] = ()
        self.alone: Group = self if comm is None else _lone_group(seat)

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks(self)

    def formed(self, key: Hashable) -> "Group | None":
        return self.alone if key == _ALONE else self._parts.get(key)

    def split(self, count: int, alike: bool) -> "Group":
        self.meetings.agree("splitting into groups", {"the count": count, "alike": alike})
        self._check_split(count)
        count, key = int(count), (count, alike)
        if key not in self._parts:
            group = self.rank // (self.size // count)
            part = self._parts[key] = self._part(key, group)
            part.group, part.groups, part.alike = group, count, alike
            part.peers = Peers(self.meetings.comm, count, self._roll_call)
        return self._parts[key]

    def _check_split(self, count: int) -> None:
        if self.from_torch:
            raise RuntimeError("groups talk through MPI, but torchrun started these ranks. Use mpiexec.")
        if self.groups > 1:
            raise ValueError(
                f"{self.ranks} cannot be split again, since groups have one number. Split world()."
            )
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise ValueError(f"count={count!r} is not a number of groups. Pass a whole number of 1 or more.")
        if self.size % count:
            raise ValueError(
                f"the job has {self.size} rank{'s' * (self.size > 1)}, which cannot form {count} equal "
                f"groups. Start it with mpiexec -n {count}, or a multiple of that."
            )

    def subgroup(self, color: int) -> Ranks:
        """The ranks that pass the same `color`, from 0, in their order. All ranks call this together."""
        key = ("colors", *self.meetings.meet("forming subgroups", color))
        if key not in self._parts:
            self._parts[key] = self._part(key, color)
        return self._parts[key].ranks

    def _part(self, key: Hashable, color: int) -> "Group":
        """The ranks have just met, so MPI's blocking calls find all of them here."""
        from_all = self.meetings.comm
        comm: Any = from_all and from_all.Split(color, self.rank)
        part = Group(comm if comm and comm.size > 1 else None, self._seat, self.ending)
        if comm:
            comm.Free()
        part.alone, part.lineage = self.alone, (*self.lineage, key)
        return part

    def follow(self, process_group: object) -> None:
        """Name a rank that is late in torch's group of these ranks, and end the job if one has ended."""
        if (circle := self.training.circle) is not None:
            circle.roll_call.enrol_torch(process_group, circle)

    def mixed(self, seed: int) -> int:
        """This group's own seed, given one that all groups have. Group 0 keeps the seed itself."""
        if self.alike or self.group == 0:
            return seed
        # Two words, since the seeds that a trainer derives for its ranks have a key of one.
        sequence = np.random.SeedSequence(seed, spawn_key=(self.group, 0))
        return int(sequence.generate_state(1, np.uint32)[0])

    def own_device(self, device: torch.device) -> torch.device:
        """`device`, with its GPU named: by this rank's place on its host, or else torch's current one."""
        if device.type != "cuda" or device.index is not None or not torch.cuda.is_available():
            return device
        if self.local_size > 1:
            return torch.device("cuda", self.local_rank % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())


def _lone_group(seat: Seat) -> Group:
    group = Group(None, seat)
    group.lineage = (_ALONE,)
    return group


def world() -> Ranks:
    """All the processes that `mpiexec`, `srun` or `torchrun` started, or else just this one."""
    group = _mpi_world()
    return (_torch_world(*place) if group.size == 1 and (place := torch_place()) else group).ranks


@cache
def _torch_world(rank: int, size: int, local_rank: int, local_size: int) -> Group:
    """Ranks that share batches but cannot talk: their collectives belong to the user's own loop."""
    seat = Seat(local_rank, local_size, max(1, len(usable_cores()) // local_size))
    group = Group(None, seat)
    group.rank, group.size, group.from_torch, group.alone = rank, size, True, _lone_group(seat)
    return group


@cache
def _mpi_world() -> Group:
    if (comm := start_mpi()) is None:
        return Group(None, Seat(0, 1, len(usable_cores())))
    # mpi4py's first such call holds the GIL while it waits. In a script, that would stop this rank serving.
    comm.allreduce(0)
    group = Group(comm, take_seat(comm), Ending(comm))
    assert group.post is not None
    group.once = Once(group.post, group.meetings)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), group.cores))
    return group


def once_per_job(function: Callable[..., T], *arguments: Hashable) -> T:
    """`function(*arguments)`, worked out on rank 0 for all the ranks that ask. Any rank may ask alone.

    The function stands at the top of a module, and its arguments and result can be pickled.
    """
    once = group_of(world()).once
    result: T = function(*arguments) if once is None else once(function, arguments)
    return result


# A forked child is not a rank.
os.register_at_fork(after_in_child=_mpi_world.cache_clear)
