"""A group of ranks that share each batch."""

import os
from collections.abc import Callable, Hashable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import torch

from ._collectives import Collectives
from ._endings import Ending
from ._host import usable_cores
from ._launch import start_mpi, torch_place
from ._once import Once
from ._post import Post

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

T = TypeVar("T")


class Ranks:
    """This process's place among those that share each batch. Get it from `world()`.

    Attributes:
        rank: This process's number, from 0.
        size: How many processes there are.
        local_rank: This process's number among the job's processes on its host.
        local_size: How many of those there are.
    """

    def __init__(self, comm: "Intracomm | None", local_rank: int, local_size: int, cores: int) -> None:
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        self.local_rank, self.local_size = local_rank, local_size
        self.group, self.groups = 0, 1
        #: This rank's share of the host's cores.
        self._cores = cores
        # Each actor has its own communicator, so that their operations need no common order.
        #: For the caller's thread: checks and agreements between phases.
        self._meetings = Collectives(comm and comm.Dup())
        #: For the caller's thread: gradients and metrics.
        self._training = Collectives(comm and comm.Dup())
        #: For the checkpoint writer.
        self._writing = Collectives(comm and comm.Dup())
        #: The group's ranks on this host.
        self._host = Collectives(comm and _on_this_host(comm))
        self._post = None if comm is None else Post(comm.Dup())
        self._from_torch = False
        self._once: Once | None = None
        self._alone = self if comm is None else Ranks(None, local_rank, local_size, cores)

    @property
    def alone(self) -> "Ranks":
        """A group of this process only, for loaders and trainers that the others have no part in."""
        return self._alone

    def _mixed(self, seed: int) -> int:
        """This group's own seed, given one that all groups have."""
        return seed

    def _own_device(self, device: torch.device) -> torch.device:
        """`device`, with its GPU named: by this rank's place on its host, or else torch's current one."""
        if device.type != "cuda" or device.index is not None or not torch.cuda.is_available():
            return device
        if self.local_size > 1:
            return torch.device("cuda", self.local_rank % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"


def _on_this_host(comm: "Intracomm") -> "Intracomm":
    from mpi4py import MPI

    return MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank))


def world() -> Ranks:
    """All the processes that `mpiexec`, `srun` or `torchrun` started, or else just this one."""
    ranks = _mpi_world()
    return _torch_world(*place) if ranks.size == 1 and (place := torch_place()) else ranks


@cache
def _torch_world(rank: int, size: int, local_rank: int, local_size: int) -> Ranks:
    """Ranks that share batches but cannot talk: their collectives belong to the user's own loop."""
    ranks = Ranks(None, local_rank, local_size, max(1, len(usable_cores()) // local_size))
    ranks._alone = Ranks(None, local_rank, local_size, ranks._cores)
    ranks.rank, ranks.size, ranks._from_torch = rank, size, True
    return ranks


@cache
def _mpi_world() -> Ranks:
    comm = start_mpi()
    own_cores = usable_cores()
    if comm is None:
        return Ranks(None, 0, 1, len(own_cores))
    # mpi4py's first such call holds the GIL while it waits. In a script, that would stop this rank serving.
    comm.allreduce(0)
    host = _on_this_host(comm)
    # A launcher may have bound each rank to its own cores already.
    sharing = sum(not own_cores.isdisjoint(cores) for cores in host.allgather(own_cores))
    ranks = Ranks(comm, host.rank, host.size, max(1, len(own_cores) // sharing))
    host.Free()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), ranks._cores))
    assert ranks._post is not None
    ranks._once = Once(ranks._post, ranks.rank, ranks.size)
    Ending(comm.Dup(), [ranks._meetings, ranks._training, ranks._writing, ranks._host], ranks._post).install()
    return ranks


def once_per_job(function: Callable[..., T], *arguments: Hashable) -> T:
    """`function(*arguments)`, worked out on rank 0 for all the ranks that ask. Any rank may ask alone.

    The function stands at the top of a module, and its arguments and result can be pickled.
    """
    once = world()._once
    result: T = function(*arguments) if once is None else once(function, arguments)
    return result


# A forked child is not a rank.
os.register_at_fork(after_in_child=_mpi_world.cache_clear)
