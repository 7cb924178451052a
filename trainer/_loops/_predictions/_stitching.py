"""Outputs for tiles, put back together one chunk at a time."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....stages import Loader
from ....stages._internal import Patches, Tiling, core_of, extent, last, meeting

#: Given tiles in ascending order: those that have an output, and that output.
_Find = Callable[[NDArray[np.int64]], Iterable[tuple[int, NDArray[Any]]]]


def tiling_of(loader: Loader, mode: str) -> Tiling:
    if core_of(loader).options.batching.moves_at_random:
        raise ValueError(
            f"The {mode!r} loader crops, flips or turns its tiles at random, so their outputs would not fit "
            "where the tiles came from. Leave those transforms out."
        )
    if not isinstance(reader := core_of(loader).reader, Patches):
        raise ValueError(
            f"The {mode!r} loader's reader is not one that patches returned, so there are no whole rows to "
            "stitch. Apply patches last, after any subset, split or concat, or leave out stitch."
        )
    return reader.tiling


def is_tile(tiling: Tiling, shape: tuple[int, ...]) -> bool:
    return shape[-len(tiling.size) :] == tiling.size


def check_outputs(tiling: Tiling, outputs: Mapping[str, NDArray[Any]]) -> None:
    tiles = {name: x for name, x in outputs.items() if is_tile(tiling, x.shape[1:])}
    if not tiles:
        shapes = {name: x.shape[1:] for name, x in outputs.items()}
        raise ValueError(
            f"The outputs have rows of the shapes {shapes}, and none ends in the tiles' size of "
            f"{tiling.size}, so there is nothing to stitch. Return one of that size, or leave out stitch."
        )
    for name, values in tiles.items():
        if tiling.overlap and values.dtype.kind not in "fc":
            raise ValueError(
                f"The output {name!r} is {values.dtype}, and where tiles overlap, the mean of two classes "
                "is no class. Return floats, such as each class's probability."
            )


class Mosaic:
    """The array for an output with `tiles` rows of that `shape`, in chunks of about `most` values."""

    def __init__(self, tiling: Tiling, tiles: int, shape: tuple[int, ...], most: int) -> None:
        self._tiling, self._lead = tiling, shape[: -len(tiling.size)]
        times = max(1, int((most / math.prod(shape)) ** (1 / len(tiling.size))))
        self._sides = np.minimum(np.multiply(tiling.size, times), tiling.grid)
        self.shape = (tiles // tiling.count, *self._lead, *tiling.grid)
        self.chunks = (1, *self._lead, *self._sides.tolist())
        self._counts = (self.shape[0], *(-(-np.array(tiling.grid) // self._sides)).tolist())
        self.count = math.prod(self._counts)

    def chunk(self, number: int, find: _Find, blank: Any) -> tuple[tuple[Any, ...], NDArray[Any]]:
        """Its place and its values. Tiles are added in their own order, whichever rank computed them."""
        row, *place = map(int, np.unravel_index(number, self._counts))
        corner = self._sides * place
        box = tuple(map(slice, corner.tolist(), np.minimum(corner + self._sides, self._tiling.grid).tolist()))
        averages = blank.dtype.kind in "fc"
        sums = np.zeros(
            (*self._lead, *extent(box)), np.promote_types(blank.dtype, float) if averages else blank.dtype
        )
        counts = np.zeros(extent(box), np.int64)
        wanted = self._tiling.touching(row, box)
        for tile, values in find(wanted) if len(wanted) else ():
            in_chunk, in_tile = meeting(box, self._tiling.origins(np.array([tile]))[0, 1:], self._tiling.size)
            sums[last(in_chunk)] += values[last(in_tile)]
            counts[in_chunk] += 1
        if averages:
            sums = np.where(counts, sums / counts.clip(1), blank)
        return (row, ..., *box), sums.astype(blank.dtype)
