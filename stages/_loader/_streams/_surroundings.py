"""What a torch `IterableDataset` finds around it on the loop's thread, for as long as one call lasts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from ....store import Ranks
from ..._data._random import Purpose, derive_key
from ..._data._turn import turn
from ..._processes import Generators
from .._schedule import Position
from ._habits import Habits
from ._kinds import has_state

#: torch has no public way to set the answer.
_TORCH_WORKER = get_worker_info.__globals__
#: In place of a rank, for a key that all have alike.
_EVERYONE = -1


class Surroundings:
    """For one loop. The generators go on from call to call, as if nothing else drew from them.

    With `shared`, each rank is one of the dataset's workers.
    """

    def __init__(self, source: Any, seed: int, epoch: int, ranks: Ranks, *, shared: bool) -> None:
        self._source, self._seed, self._ranks, self._resumes = source, seed, ranks, has_state(source)
        self._states: list[Any] | None = None
        self._worker = None
        if shared:
            # As in torch, where `seed - id` is the same for all workers.
            own = (derive_key(Purpose.STREAM, seed, epoch) >> 33) + ranks.rank
            self._worker = _TORCH_WORKER["WorkerInfo"](
                id=ranks.rank, num_workers=ranks.size, seed=own, dataset=source
            )

    @cached_property
    def _habits(self) -> Habits:
        return Habits(self._source)

    @cached_property
    def _generators(self) -> Generators:
        return Generators(self._habits.generators)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with turn(), self._generators.borrowed():
            if self._states is not None:
                self._generators.restore(self._states)
            # The loader may itself be in a worker of torch's.
            outer = _TORCH_WORKER["_worker_info"]
            _TORCH_WORKER["_worker_info"] = self._worker or outer
            try:
                yield
            finally:
                _TORCH_WORKER["_worker_info"] = outer
                self._states = self._generators.states()

    def seed_loop(self, at: Position) -> None:
        """A stream that resumes finds what it found at the epoch's start. Others must not repeat that."""
        rank = _EVERYONE if self._habits.divides_a_shuffle else self._ranks.rank
        self._seed_from(at.epoch, 0 if self._resumes else at.step, rank)

    def seed_block(self, at: Position) -> None:
        """A stream that resumes there makes the same draws."""
        if at.step and self._resumes and not self._habits.seeds_globals:
            self._seed_from(*at, self._ranks.rank)

    def seed_after_first_sample(self, at: Position) -> None:
        """By then it has drawn its order, and the ranks' draws may part."""
        habits = self._habits
        if habits.divides_a_shuffle and not habits.seeds_globals and not (at.step and self._resumes):
            self._seed_from(*at, self._ranks.rank)

    def _seed_from(self, epoch: int, step: int, rank: int) -> None:
        key = derive_key(Purpose.STREAM, Purpose.GLOBALS, self._seed, epoch, step, rank)
        self._generators.seed(np.array([key], np.uint64))
