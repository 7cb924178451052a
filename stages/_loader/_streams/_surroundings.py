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
from ._places import Shared

#: torch has no public way to set the answer.
_TORCH_WORKER = get_worker_info.__globals__
#: In place of a rank, for a key that all have alike.
_EVERYONE = -1


def _noting_the_question() -> Any:
    """Stands in for the code of `get_worker_info`, and so has the globals of torch's module."""
    return globals().setdefault("_headrace_answer", globals()["_worker_info"])


class Surroundings:
    """For one loop. The generators go on from call to call, as if nothing else drew from them."""

    def __init__(self, source: Any, seed: int, ranks: Ranks, shared: Shared | None) -> None:
        self._source, self._seed, self._ranks, self._resumes = source, seed, ranks, has_state(source)
        self._states: list[Any] | None = None
        #: While it is None, `asked` notes whether the dataset calls `get_worker_info`.
        self.shared = shared
        self.asked = False
        #: Whether all ranks draw alike, so that their samples can be compared.
        self.alike = False
        self._worker = None

    @cached_property
    def habits(self) -> Habits:
        return Habits(self._source)

    @cached_property
    def _generators(self) -> Generators:
        return Generators(self.habits.generators)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with turn(), self._generators.borrowed():
            if self._states is not None:
                self._generators.restore(self._states)
            # The loader may itself be in a worker of torch's.
            outer, code = _TORCH_WORKER["_worker_info"], get_worker_info.__code__
            _TORCH_WORKER["_worker_info"] = self._worker or outer
            if self.shared is None:
                get_worker_info.__code__ = _noting_the_question.__code__
            try:
                yield
            finally:
                _TORCH_WORKER["_worker_info"] = outer
                if self.shared is None:
                    get_worker_info.__code__ = code
                    self.asked |= _TORCH_WORKER.pop("_headrace_answer", self) is not self
                self._states = self._generators.states()

    def become_worker(self, epoch: int) -> None:
        rank, size = self._ranks.rank, self._ranks.size
        if self.shared == "workers":
            # As in torch, where `seed - id` is the same for all workers.
            own = (derive_key(Purpose.STREAM, self._seed, epoch) >> 33) + rank
            info = _TORCH_WORKER["WorkerInfo"](id=rank, num_workers=size, seed=own, dataset=self._source)
            _TORCH_WORKER["_worker_info"] = self._worker = info

    def seed_loop(self, at: Position) -> None:
        """A stream that resumes finds what it found at the epoch's start. Others must not repeat that."""
        rank = _EVERYONE if self._divides_a_shuffle else self._ranks.rank
        self._seed_from(at.epoch, 0 if self._resumes else at.step, rank)

    def seed_block(self, at: Position) -> None:
        """A stream that resumes there makes the same draws."""
        if at.step and self._resumes and not self.habits.seeds_globals:
            self._seed_from(*at, self._ranks.rank)

    def seed_after_first_sample(self, at: Position) -> None:
        """By then it has drawn its order, and the ranks' draws may part."""
        if self._divides_a_shuffle and not (at.step and self._resumes):
            self.seed_apart(at)

    def seed_apart(self, at: Position) -> None:
        if not self.habits.seeds_globals:
            self._seed_from(*at, self._ranks.rank)

    @property
    def _divides_a_shuffle(self) -> bool:
        return self.habits.divides_a_shuffle or (self.habits.shuffles and self.shared == "workers")

    def _seed_from(self, epoch: int, step: int, rank: int) -> None:
        rank = min(rank, 0) if self.alike or self.shared == "samples" else rank
        key = derive_key(Purpose.STREAM, Purpose.GLOBALS, self._seed, epoch, step, rank)
        self._generators.seed(np.array([key], np.uint64))
