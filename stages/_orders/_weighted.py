"""Drawing samples with replacement, in proportion to their weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...pipeline._internal import whole_number
from .._data._columns import Array, Indices
from .._data._random import Purpose, derive_key, random_words, unit_floats
from ._order import Order, check_one_each, fingerprint, per_sample


class Weighted:
    """An order that draws each position's sample on its own, with a chance in proportion to its weight.

    A sample that is drawn twice gets two different augmentations.

    Args:
        weights: One number for each of the reader's samples, none negative and not all zero.
        samples: The draws in an epoch; by default as many as there are samples.
    """

    def __init__(self, weights: ArrayLike, samples: int | None = None) -> None:
        values = per_sample("weights", weights)
        if not values.any():
            raise ValueError("the weights are all zero, so no sample could be drawn; give some a weight")
        # Scaled first, so that the sum cannot overflow.
        self._ends = (values / values.max()).cumsum()
        self._last = int(np.flatnonzero(values)[-1])
        self._samples = len(values) if samples is None else whole_number("samples", samples, 1)

    def _bind(self, reader: Any, batch_size: int, seed: int) -> Order:
        check_one_each("weights", len(self._ends), reader)
        return _Draws(self._ends[: self._last + 1], self._samples, seed)


class _Draws(Order):
    def __init__(self, ends: Array, size: int, seed: int) -> None:
        self.size = size
        self.name = f"{size} draws by the weights {fingerprint(ends)}"
        self._ends, self._seed = ends, seed

    def at(self, epoch: int, positions: Indices) -> Indices:
        uniform = unit_floats(random_words(derive_key(Purpose.WEIGHTED, self._seed, epoch), positions))
        indices: Indices = (
            self._ends[:-1].searchsorted(uniform * self._ends[-1], side="right").astype(np.int64)
        )
        return indices
