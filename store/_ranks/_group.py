"""A group of ranks that share each batch."""

import os
import zlib
from collections.abc import Hashable
from functools import cached_property
from numbers import Integral
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch

from ._collectives import Collectives, Peers
from ._comm import Comm, Engine, end_alone
from ._endings import Ending
from ._host import Seat, take_seat
from ._once import Once
from ._post import Post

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

    def __init__(self, inner: "Group", lineage: tuple[Hashable, ...]) -> None:
        self._inner, self._lineage = inner, lineage
        self.rank, self.size = inner.rank, inner.size
        self.group, self.groups = inner.group, inner.groups

    @property
    def local_rank(self) -> int:
        return self._inner.job.seat.local_rank

    @property
    def local_size(self) -> int:
        return self._inner.job.seat.local_size

    @property
    def alone(self) -> "Ranks":
        """A group of this process only, for loaders and trainers that the others have no part in."""
        return self._inner.alone.for_good

    def split(self, count: int, *, alike: bool = False) -> "Ranks":
        """This process's group, of `count` equal blocks of consecutive ranks. All ranks call this together.

        Each group mixes its number into the seeds of its loaders and trainers, unless `alike`.
        """
        return self._inner.split(count, alike).ranks

    def gather(self, value: T) -> list[T]:
        """Every rank's small `value`, which is pickled, in their order. All ranks call this together.

        If a signal has ended a trainer of the job meanwhile, this rank exits with the same status.
        """
        self._inner.join()
        ending = self._inner.job.ending
        return self._inner.meetings.meet("gathering values", value, ending.follow_signal if ending else None)

    def abort(self, message: str, status: int = 1) -> NoReturn:
        """End every rank of the job at once. If several call this, the log has only the first's message."""
        job = self._inner.job
        if job.ending is not None:
            job.ending.abort(status, message)
        end_alone(status, message)

    def __repr__(self) -> str:
        group = f" in group {self.group} of {self.groups}" if self.groups > 1 else ""
        return f"<rank {self.rank} of {self.size}{group}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranks) and group_of(other) is self._inner

    def __hash__(self) -> int:
        return hash(self._inner)

    def __copy__(self) -> "Ranks":
        return self

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._lineage, self.size, repr(self))


def _unpickled(lineage: tuple[Hashable, ...], size: int, name: str) -> Ranks:
    """Only groups that exist are found, since forming one takes all ranks, and one may load alone."""
    from ._world import world

    group: Group | None = group_of(world())
    for key in lineage:
        group = group and group.formed(key)
    if group is None or group.size != size:
        raise ValueError(
            f"the pickle holds {name}, and this process, {world()}, is in no such group, so its share of "
            "each batch would be wrong. Load it in a job of the same size, after the same split, or pickle "
            "a loader that was made without ranks=."
        )
    return group.for_good if lineage == (_ALONE,) else group.ranks


def group_of(ranks: Ranks) -> "Group":
    return ranks._inner


class Job:
    """The ranks of one engine. They are connected only as far as they have needed to be."""

    def __init__(self, engine: Engine | None, seat: Seat, *, limits_threads: bool = False) -> None:
        self.engine, self.seat, self._limits_threads = engine, seat, limits_threads
        self.has_met = False
        #: How the job ends, once any of its ranks may depend on another between meetings.
        self.ending: Ending | None = None

    def meet(self) -> None:
        """Learn who shares this host. All ranks make their first call together."""
        if self.engine is None or self.has_met:
            return
        seat = take_seat(self.engine.everyone.rank, self.engine.neighbours())
        # The ranks of a process group may be only some of those on the host.
        self.seat, self.has_met = max(seat, self.seat, key=lambda each: each.local_size), True
        if self._limits_threads and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(min(torch.get_num_threads(), self.seat.cores))


class Group:
    """The inside of a `Ranks`: the communicators through which its ranks talk."""

    def __init__(self, job: Job, comm: Comm | None) -> None:
        self.job, self._comm = job, comm
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        self.group, self.groups = 0, 1
        # Each actor has its own communicator, so that their operations need no common order.
        #: For the caller's thread: checks and agreements between phases.
        self.meetings = Collectives(comm and comm.dup("meetings"))
        #: For the caller's thread: gradients and metrics.
        self.training = Collectives(comm and comm.dup("training"))
        #: For the checkpoint writer.
        self.writing = Collectives(comm and comm.dup("writing"))
        self._host, self._post = Collectives(None), cast(Post | None, None)
        self.once: Once | None = None
        #: The way to the other groups, if `split` made this one.
        self.peers: Peers | None = None
        self.alike = False
        #: The groups made of this one, kept because an MPI library has few communicators to give.
        self._parts: dict[Hashable, Group] = {}
        #: The keys that lead from the whole job to this group, each for `formed`.
        self.lineage: tuple[Hashable, ...] = ()
        self.alone: Group = self if comm is None else Group(job, None)

    @classmethod
    def of_all(cls, job: Job) -> "Group":
        return cls(job, job.engine.everyone if job.engine else None)

    def meet(self) -> None:
        """Make this rank's place on its host certain. All ranks make their first call together."""
        if self._comm is not None:
            self.job.meet()

    def join(self) -> None:
        """From now on these ranks may ask each other at any time, so they watch each other and end together.

        All of them make their first call together. Ranks that only meet now and then need none of that.
        """
        job, comm = self.job, self._comm
        if comm is None or job.engine is None or self._post is not None:
            return
        job.meet()
        if job.ending is None:
            self.meetings.meet("joining the other ranks", None)
            job.ending = Ending(job.engine)
        for collectives in (self.meetings, self.training, self.writing):
            collectives.enrol(job.ending.roll_call)
        here = [place for place, member in enumerate(comm.members) if member in job.engine.neighbours()]
        host = comm.part("host", here)
        self._host = Collectives(host if host.size > 1 else None, job.ending.roll_call)
        self._post = Post(comm.dup("post"), job.engine)
        job.ending.posts.append(self._post)

    @property
    def host(self) -> Collectives:
        """The group's ranks on this host. It joins the group."""
        self.join()
        return self._host

    @property
    def post(self) -> Post | None:
        """None for one rank. It joins the group."""
        self.join()
        return self._post

    @property
    def cores(self) -> int:
        """This rank's share of the host's."""
        return self.job.seat.cores

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks(self, self.lineage)

    @cached_property
    def for_good(self) -> Ranks:
        """What `alone` gives. It is never what `world()` gives, since one process may yet become a rank."""
        return Ranks(self, (_ALONE,))

    def adopt(self, key: Hashable, part: "Group") -> None:
        self._parts[key], part.lineage = part, (*self.lineage, key)

    def formed(self, key: Hashable) -> "Group | None":
        return self.alone if key == _ALONE else self._parts.get(key)

    def split(self, count: int, alike: bool) -> "Group":
        self.meetings.agree("splitting into groups", {"the count": count, "alike": alike})
        self._check_split(count)
        count, key = int(count), (count, alike)
        if key not in self._parts:
            group = self.rank // (self.size // count)
            part = self._part(key, [n * count // self.size for n in range(self.size)])
            part.group, part.groups, part.alike = group, count, alike
            comm, ending = self._comm and self._comm.dup(f"peers {key}"), self.job.ending
            part.peers = Peers(comm, count, ending.roll_call if ending else None)
        return self._parts[key]

    def _check_split(self, count: int) -> None:
        if self.groups > 1:
            raise ValueError(
                f"{self.ranks} cannot be split again, since groups have one number. Split world()."
            )
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise ValueError(f"count={count!r} is not a number of groups. Pass a whole number of 1 or more.")
        if self.size % count:
            raise ValueError(
                f"the job has {self.size} rank{'s' * (self.size > 1)}, which cannot form {count} equal "
                f"groups. Start it on {count} ranks, or a multiple of that."
            )

    def subgroup(self, color: int) -> Ranks:
        """The ranks that pass the same `color`, from 0, in their order. All ranks call this together."""
        key = ("colors", *(colors := self.meetings.meet("forming subgroups", color)))
        if key not in self._parts:
            self._part(key, colors)
        return self._parts[key].ranks

    def _part(self, key: Hashable, colors: list[int]) -> "Group":
        """The ranks have just met, so MPI's blocking calls find all of them here."""
        self.join()
        places = [place for place, color in enumerate(colors) if color == colors[self.rank]]
        comm = self._comm and self._comm.part(f"part {zlib.crc32(repr(key).encode())}", places)
        part = Group(self.job, comm if len(places) > 1 else None)
        part.join()
        part.alone = self.alone
        self.adopt(key, part)
        return part

    def follow(self, process_group: object) -> None:
        """Name a rank that is late in torch's group of these ranks, and end the job if one has ended."""
        self.join()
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
        """`device`, with its GPU named: the one that the script has chosen, or else one by this rank's place.

        That becomes torch's current one, so that "cuda" means the same to the script.
        """
        if device.type != "cuda" or device.index is not None or not torch.cuda.is_available():
            return device
        if not (index := torch.cuda.current_device()):
            torch.cuda.set_device(index := self.job.seat.local_rank % torch.cuda.device_count())
        return torch.device("cuda", index)
