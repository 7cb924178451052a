"""The meaning of a loader's `order` argument, and the orders that users write out themselves."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...store._internal import grouped
from .._data._columns import Indices
from .._data._reader import checked_indices
from ._by_chunk import ByChunk
from ._by_length import ByLength
from ._order import Order, Sequential, Shuffled, fingerprint
from ._weighted import Weighted

#: A function's first epoch is checked whole when the loader is made, up to this many steps.
_STEPS_CHECKED = 1000


def bind_order(order: Any, reader: Any, batch_size: int, seed: int, *, shuffle: bool) -> Order:
    if len(reader) == 0:
        raise ValueError("the reader has no samples, so there is nothing to load")
    if order is None:
        return Shuffled(len(reader), seed) if shuffle else Sequential(len(reader))
    if isinstance(order, ByChunk | ByLength | Weighted):
        return order._bind(reader, batch_size, seed)
    if isinstance(order, Sequence | np.ndarray | torch.Tensor) and not isinstance(order, str):
        return _Listed(checked_indices(order, len(reader)).copy())
    if callable(order) and not isinstance(order, type):
        return _Computed(order, len(reader), batch_size, seed)
    raise TypeError(
        f"order is {order!r}. It must be Weighted(...), ByLength(...), ByChunk(), a list of indices, or a "
        "function of (seed, epoch, step) that returns the indices of that global batch."
    )


class _Listed(Order):
    def __init__(self, indices: Indices) -> None:
        if not len(indices):
            raise ValueError("order is an empty list of indices, so there is nothing to load")
        self.size, self._indices = len(indices), indices
        self.name = f"the {len(indices)} indices {fingerprint(indices)}"

    def at(self, epoch: int, positions: Indices) -> Indices:
        return self._indices[positions]


class _Computed(Order):
    def __init__(
        self, function: Callable[[int, int, int], Any], samples: int, batch_size: int, seed: int
    ) -> None:
        self._function, self._samples, self._batch_size, self._seed = function, samples, batch_size, seed
        self.size = len(function) if hasattr(function, "__len__") else samples
        if self.size < 1:
            raise ValueError("the order's length is 0, so there is nothing to load")
        steps = -(-self.size // batch_size)
        first, *_ = [self._batch(0, step) for step in [*range(min(steps, _STEPS_CHECKED)), steps - 1]]
        if not np.array_equal(first, self._batch(0, 0)):
            raise ValueError(
                "the order gave two different batches for the same seed, epoch and step, so ranks and "
                "resumed runs would differ. Use numpy.random.default_rng([seed, epoch, step])."
            )
        self.name = f"a function of {self.size} samples that begins with {fingerprint(first)}"

    def at(self, epoch: int, positions: Indices) -> Indices:
        indices = np.empty_like(positions)
        for step, rows in grouped(positions // self._batch_size):
            indices[rows] = self._batch(epoch, step)[positions[rows] % self._batch_size]
        return indices

    def _batch(self, epoch: int, step: int) -> Indices:
        where = f"for epoch {epoch}, step {step}"
        returned = self._function(self._seed, epoch, step)
        try:
            indices = checked_indices(returned, self._samples)
        except (IndexError, TypeError) as error:
            raise type(error)(f"the order is wrong {where}: {error}") from None
        needed = min(self._batch_size, self.size - step * self._batch_size)
        if len(indices) not in (needed, self._batch_size):
            raise ValueError(
                f"the order returned {len(indices):,} indices {where}, and that global batch has {needed:,}"
            )
        return indices.copy()
