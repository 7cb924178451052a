"""A shuffle for chunked data that is too large to keep."""

from functools import lru_cache
from typing import Any

import numpy as np

from ...pipeline._internal import whole_number
from ...store._internal import grouped
from .._data._columns import Indices
from .._data._permutation import Permutation
from .._data._random import Purpose, derive_key
from .._data._reader import chunks_of, name_of
from ._order import Order


class ByChunk:
    """An order that shuffles the chunks, and then the samples within each `window` of chunks.

    Only a window or two need be in memory for each chunk to be read once per epoch. A larger window mixes
    better. Like the full shuffle, it depends only on the seed and the epoch.
    """

    def __init__(self, window: int = 16) -> None:
        self.window = whole_number("window", window, 1)

    def _bind(self, reader: Any, batch_size: int, seed: int) -> Order:
        if (chunks := chunks_of(reader)) is None:
            raise ValueError(
                f"ByChunk needs a reader with chunks, and {name_of(reader)} has none. Leave out order= for "
                "the full shuffle, or set its `chunks` to the first index of each, such as range(0, n, 1000)."
            )
        return _ChunkOrder(np.append(chunks, len(reader)), self.window, seed)


class _ChunkOrder(Order):
    def __init__(self, bounds: Indices, window: int, seed: int) -> None:
        self.size = int(bounds[-1])
        self.name = f"{len(bounds) - 1} chunks in windows of {window}"
        self._window = window
        self._seed = seed

        @lru_cache(maxsize=2)
        def chunks_in_order(epoch: int) -> tuple[Indices, Indices]:
            """Each chunk's first index, and the positions at which the chunks begin and the last ends."""
            count = len(bounds) - 1
            chunks = Permutation(count, derive_key(Purpose.CHUNKS, seed, epoch))(np.arange(count))
            return bounds[chunks], np.append(0, np.diff(bounds)[chunks].cumsum())

        self._chunks_in_order = chunks_in_order

    def at(self, epoch: int, positions: Indices) -> Indices:
        firsts, bounds = self._chunks_in_order(epoch)
        windows = np.append(bounds[: -1 : self._window], self.size)
        mixed = np.empty_like(positions)
        for window, rows in grouped(windows.searchsorted(positions, side="right") - 1):
            start, end = windows[window : window + 2].tolist()
            key = derive_key(Purpose.CHUNKS, self._seed, epoch, window)
            mixed[rows] = start + Permutation(end - start, key)(positions[rows] - start)
        chunks = bounds.searchsorted(mixed, side="right") - 1
        indices: Indices = firsts[chunks] + mixed - bounds[chunks]
        return indices
