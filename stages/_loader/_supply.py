"""What a loader needs from its data, whether that is a reader or a stream."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

from ...pipeline import Stage
from ...store import Ranks
from ...store._internal import group_of
from .._fetching._pace import Pace
from .._fetching._persistence import Persistence
from .._fetching._stores import StoreSetting
from .._fetching._workers import Workers
from ._batch_stages import Batching, Collate, Transforming
from ._cursor import Cursor
from ._schedule import Position

#: A reply takes some milliseconds when the other rank is busy computing.
ASKED_AHEAD = 4


@dataclass(frozen=True)
class Options:
    """A loader's arguments, checked."""

    batch_size: int
    shuffle: bool
    seed: int
    order: Any
    shuffle_buffer: int
    transforms: Iterable[Any]
    collate_fn: Collate | None
    store: StoreSetting
    drop_last: bool
    skip_bad: int
    persistence: Persistence
    workers: Workers
    processes: int
    ranks: Ranks
    pace: Pace

    def transforming(self) -> Transforming:
        return Transforming(Batching(self.transforms, self.seed, self.collate_fn), self.pace)


class Supply(ABC):
    """The first stages of a loader, up to the last transform. All its ranks make one together."""

    source_name: str
    stages: list[Stage]
    transform: Transforming
    cursor: Cursor
    #: The batches in an epoch, unless only their end tells.
    steps: int | None
    #: Whether all loops would move the same position in the data, so that only one may run.
    exclusive = False
    #: Whether what was prefetched can be had again.
    rewinds = True

    @abstractmethod
    def parcels(self, start: Position) -> AsyncIterator[Any]:
        """The source of one run."""


def exchange_stage(work: Any) -> Stage:
    return Stage(work, name="exchange", workers=ASKED_AHEAD, capacity=0)


def require_mpi(ranks: Ranks, what: str, remedy: str) -> None:
    if group_of(ranks).from_torch:
        raise ValueError(
            f"{what} needs MPI, but these {ranks.size} ranks come from torch.distributed. Start the script "
            f"with mpiexec or srun, or {remedy}."
        )
