"""Where the tiles of a row lie."""

import math
from functools import reduce

import numpy as np

from ._columns import Indices
from ._variable import Box


class Tiling:
    """Tiles of `size` on the `grid` of each row, numbered row by row, and within a row in row-major order."""

    def __init__(self, grid: tuple[int, ...], size: tuple[int, ...], stride: tuple[int, ...]) -> None:
        self.grid, self.size = grid, size
        #: Where tiles begin along each axis. The last one ends at the edge.
        self.starts = [
            np.append(np.arange(0, length - side, step), length - side)
            for length, side, step in zip(grid, size, stride, strict=True)
        ]
        self._counts = tuple(map(len, self.starts))
        #: The tiles in one row.
        self.count = math.prod(self._counts)
        reach = [
            (starts.searchsorted(starts + side) - np.arange(len(starts))).max() - 1
            for starts, side in zip(self.starts, size, strict=True)
        ]
        #: How far apart the numbers of two tiles that overlap may be.
        self.overlap = int(np.ravel_multi_index(reach, self._counts))

    def origins(self, tiles: Indices) -> Indices:
        """Each one's row and corner."""
        rows, within = np.divmod(tiles, self.count)
        places = np.unravel_index(within, self._counts)
        return np.stack([rows, *map(np.take, self.starts, places)], axis=1)

    def touching(self, row: int, box: Box) -> Indices:
        """The tiles that have values in the box, in ascending order."""
        places = [
            np.arange(*starts.searchsorted([edge.start - side + 1, edge.stop]))
            * math.prod(self._counts[n + 1 :])
            for n, (starts, side, edge) in enumerate(zip(self.starts, self.size, box, strict=True))
        ]
        tiles: Indices = reduce(np.add.outer, places).ravel() + row * self.count
        return tiles
