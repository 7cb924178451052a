"""The orders that can replace the full shuffle. Like it, they depend only on the seed and the epoch."""

from collections.abc import Sized
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...pipeline._internal import whole_number
from ...store._internal import grouped
from .._data._columns import Indices
from .._data._permutation import Permutation
from .._data._random import Purpose, derive_key, random_words, unit_floats
from .._data._reader import chunks_of, name_of
from ._order import At, Order, Policy, fingerprint, in_runs, one_number_each, shuffled
from ._timeline import Timeline


class ByChunk(Policy):
    """An order that shuffles the chunks, and then the samples within each `window` of chunks.

    Only a window or two need be in memory for each chunk to be read once per epoch. A larger window mixes
    better. Like the full shuffle, it depends only on the seed and the epoch.
    """

    def __init__(self, window: int = 16) -> None:
        self.window = whole_number("window", window, 1)

    def _bind(self, reader: Any, batch_size: int, seed: int) -> Order:
        if (firsts := chunks_of(reader)) is None:
            raise ValueError(
                f"ByChunk needs a reader with chunks, and {name_of(reader)} has none. Leave out order= for "
                "the full shuffle, or set its `chunks` to the first index of each, such as range(0, n, 1000)."
            )
        size, window = len(reader), self.window
        lengths = np.diff(firsts, append=size)

        @lru_cache(maxsize=2)
        def chunks_in_order(epoch: int) -> tuple[Indices, Indices]:
            """Each chunk's first index, and the positions at which the chunks begin and the last ends."""
            chunks = Permutation(len(firsts), derive_key(Purpose.CHUNKS, seed, epoch))(np.arange(len(firsts)))
            return firsts[chunks], np.append(0, lengths[chunks].cumsum())

        def at(epoch: int, positions: Indices) -> Indices:
            starts, bounds = chunks_in_order(epoch)
            windows = np.append(bounds[:-1:window], size)
            mixed = np.empty_like(positions)
            for number, rows in grouped(windows.searchsorted(positions, side="right") - 1):
                start, end = windows[number : number + 2].tolist()
                key = derive_key(Purpose.CHUNKS, seed, epoch, number)
                mixed[rows] = start + Permutation(end - start, key)(positions[rows] - start)
            chunks = bounds.searchsorted(mixed, side="right") - 1
            indices: Indices = starts[chunks] + mixed - bounds[chunks]
            return indices

        return Order(size, f"{len(firsts)} chunks in windows of {window}", at)


class ByLength(Policy):
    """An order that shuffles, sorts each `pool` of batches by length, and shuffles the batches of the pool.

    Each sample comes once per epoch. A larger pool pads less, and varies the batches less between epochs.

    Args:
        lengths: One number for each of the reader's samples.
        pool: How many batches are sorted together.
    """

    def __init__(self, lengths: ArrayLike, pool: int = 50) -> None:
        self._lengths = one_number_each("lengths", lengths)
        self._pool = whole_number("pool", pool, 1)

    def _bind(self, reader: Any, batch_size: int, seed: int) -> Order:
        _check_one_each("lengths", len(self._lengths), reader)
        size, pooled = len(reader), cache(partial(self._pooled, len(reader), seed))

        def along(timeline: Timeline) -> At:
            # An epoch keeps the pools with which it began, or samples would be repeated and missed.
            return lambda epoch, positions: pooled(timeline.leg_at(epoch, 0).batch_size)(epoch, positions)

        name = f"pools of {self._pool} by the lengths {fingerprint(self._lengths)}"
        return Order(size, name, pooled(batch_size), along)

    def _pooled(self, size: int, seed: int, batch_size: int) -> At:
        pool_size = self._pool * batch_size
        shuffle = shuffled(size, seed)

        @lru_cache(maxsize=2)
        def sorted_pool(epoch: int, number: int) -> Indices:
            members = shuffle.at(epoch, np.arange(number * pool_size, min(size, (number + 1) * pool_size)))
            # The short last batch stays unsorted, or drop_last would always drop the longest samples.
            full, rest = np.split(members, [len(members) // batch_size * batch_size])
            batches = full[np.argsort(self._lengths[full], kind="stable")].reshape(-1, batch_size)
            mixed = Permutation(len(batches), derive_key(Purpose.LENGTHS, seed, epoch, number))
            return np.append(batches[mixed(np.arange(len(batches)))], rest)

        return in_runs(pool_size, sorted_pool)


class Weighted(Policy):
    """An order that draws each position's sample on its own, with a chance in proportion to its weight.

    A sample that is drawn twice gets two different augmentations.

    Args:
        weights: One number for each of the reader's samples, none negative and not all zero.
        samples: The draws in an epoch; by default as many as there are samples.
    """

    def __init__(self, weights: ArrayLike, samples: int | None = None) -> None:
        values = one_number_each("weights", weights)
        if not values.any():
            raise ValueError("the weights are all zero, so no sample could be drawn; give some a weight")
        # Scaled first, so that the sum cannot overflow.
        self._ends = (values / values.max()).cumsum()
        self._last = int(np.flatnonzero(values)[-1])
        self._samples = len(values) if samples is None else whole_number("samples", samples, 1)

    def _bind(self, reader: Any, batch_size: int, seed: int) -> Order:
        _check_one_each("weights", len(self._ends), reader)
        ends = self._ends[: self._last + 1]

        def at(epoch: int, positions: Indices) -> Indices:
            uniform = unit_floats(random_words(derive_key(Purpose.WEIGHTED, seed, epoch), positions))
            indices: Indices = ends[:-1].searchsorted(uniform * ends[-1], side="right").astype(np.int64)
            return indices

        return Order(self._samples, f"{self._samples} draws by the weights {fingerprint(ends)}", at)


def _check_one_each(name: str, count: int, reader: Sized) -> None:
    if count != len(reader):
        raise ValueError(
            f"there are {count:,} {name} for {len(reader):,} samples. Give one for each sample of the reader "
            "that the loader gets; after a split, that is the part and not the whole."
        )
