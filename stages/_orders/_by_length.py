"""A shuffle that puts samples of similar length into the same batch, so that little is padded."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...pipeline._internal import whole_number
from ...store._internal import grouped
from .._data._columns import Array, Indices
from .._data._permutation import Permutation
from .._data._random import Purpose, derive_key
from ._order import Order, Shuffled, check_one_each, fingerprint, per_sample


class ByLength:
    """An order that shuffles, sorts each `pool` of batches by length, and shuffles the batches of the pool.

    Each sample comes once per epoch. A larger pool pads less, and varies the batches less between epochs.

    Args:
        lengths: One number for each of the reader's samples.
        pool: How many batches are sorted together.
    """

    def __init__(self, lengths: ArrayLike, pool: int = 50) -> None:
        self._lengths = per_sample("lengths", lengths)
        self._pool = whole_number("pool", pool, 1)

    def _bind(self, reader: Any, batch_size: int, seed: int) -> Order:
        check_one_each("lengths", len(self._lengths), reader)
        return _Pools(self._lengths, self._pool, batch_size, seed)


class _Pools(Order):
    def __init__(self, lengths: Array, pool: int, batch_size: int, seed: int) -> None:
        self.size = size = len(lengths)
        self.name = f"pools of {pool} by the lengths {fingerprint(lengths)}"
        self._pool_size = pool_size = pool * batch_size
        shuffled = Shuffled(size, seed)

        @lru_cache(maxsize=2)
        def sorted_pool(epoch: int, number: int) -> Indices:
            members = shuffled.at(epoch, np.arange(number * pool_size, min(size, (number + 1) * pool_size)))
            # The short last batch stays unsorted, or drop_last would always drop the longest samples.
            full, rest = np.split(members, [len(members) // batch_size * batch_size])
            batches = full[np.argsort(lengths[full], kind="stable")].reshape(-1, batch_size)
            mixed = Permutation(len(batches), derive_key(Purpose.LENGTHS, seed, epoch, number))
            return np.append(batches[mixed(np.arange(len(batches)))], rest)

        self._sorted_pool = sorted_pool

    def at(self, epoch: int, positions: Indices) -> Indices:
        indices = np.empty_like(positions)
        for number, rows in grouped(positions // self._pool_size):
            indices[rows] = self._sorted_pool(epoch, number)[positions[rows] % self._pool_size]
        return indices
