"""A field's rows in blocks, which a store keeps as it does any samples, and the tiles that are cut from them.

Each stored chunk is divided into blocks of about a tile's size, so a batch does not copy whole chunks. A
chunk's blocks have consecutive indices, so the store reads them together, and once.
"""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ...store._internal import grouped
from .._data._columns import Columns, Indices
from .._data._parcel import Form
from .._data._reader import Reader, name_of
from .._data._rows import Rows
from .._data._tiling import Tiling
from .._data._variable import meeting, whole
from ._view import View

#: A smaller block costs more to keep track of than to copy.
_LEAST_VALUES = 1024


class Blocks(Reader):
    """Of the last `len(size)` axes of a reader's only field. What passes a chunk's edge is zero.

    An index counts the chunk on the grid, then the row, then the block in the chunk.
    """

    def __init__(self, reader: Reader, size: tuple[int, ...]) -> None:
        ((self.name, field),) = reader.fields.items()
        self._reader, self._cutting = reader, reader.cutting(self.name)
        self.source, self.on_storage = name_of(reader), reader.on_storage
        shape, count = [length or 0 for length in field.shape], len(size)
        self._lead, self._grid = shape[:-count], np.array(shape[-count:])
        wanted = np.maximum(size, round(_LEAST_VALUES ** (1 / count)))
        stored = np.array(self._cutting.chunk_shape[-count:])
        self._chunk = np.minimum(np.where(stored, stored, wanted), self._grid)
        self.sides = -(-self._chunk // -(-self._chunk // wanted))
        self._across, self._within = -(-self._grid // self._chunk), -(-self._chunk // self.sides)
        self.stripe = int(self._chunk[0])
        self._rows = 1 if self._cutting.is_static else len(reader)
        self._counts = (*self._across.tolist(), self._rows, *self._within.tolist())
        self.fields = {self.name: replace(field, shape=(*self._lead, *self.sides.tolist()))}
        together = reader.chunks if reader.whole_chunks and self._rows > 1 else None
        #: The first of each run of rows that share their chunks.
        self.bands = np.arange(self._rows) if together is None else together
        self.whole_chunks = bool(len(self.bands) < self._rows or self._within.prod() > 1)
        if self.whole_chunks:
            firsts = np.add.outer(np.arange(self._across.prod()) * self._rows, self.bands)
            self.chunks = firsts.ravel() * self._within.prod()

    def __len__(self) -> int:
        return math.prod(self._counts)

    def locate(self, index: int) -> str:
        (row,), (corner,), _ = self.places(np.array([index]))
        return f"{self.name!r} from {tuple(corner.tolist())} on, in {self._reader.locate(int(row))}"

    def places(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        """Each block's row, where it begins on the grid, and where it ends."""
        found, count = np.stack(np.unravel_index(indices, self._counts), axis=1), len(self._grid)
        chunks = found[:, :count] * self._chunk
        starts = chunks + found[:, count + 1 :] * self.sides
        return (
            found[:, count],
            starts,
            np.minimum(np.minimum(starts + self.sides, chunks + self._chunk), self._grid),
        )

    def under(self, origins: Indices, size: tuple[int, ...]) -> Indices:
        """For each tile, the blocks that it touches. Some may be there twice."""
        first, last = (
            at // self._chunk * self._within + at % self._chunk // self.sides
            for at in (origins[:, 1:], origins[:, 1:] + size - 1)
        )
        steps = np.array(list(product(*map(range, (last - first).max(axis=0) + 1))))
        chunks, blocks = np.divmod(np.minimum(first[:, None] + steps, last[:, None]), self._within)
        places = (*np.moveaxis(chunks, -1, 0), origins[:, :1] % self._rows, *np.moveaxis(blocks, -1, 0))
        return np.asarray(np.ravel_multi_index(places, self._counts))

    def read_stored(self, indices: Indices) -> Columns:
        result = np.zeros((len(indices), *self._lead, *self.sides), self.fields[self.name].dtype)
        rows, starts, stops = self.places(indices)
        inside = np.flatnonzero((starts < stops).all(axis=1))
        chunks = (
            indices // self._within.prod() - rows + self.bands[self.bands.searchsorted(rows, "right") - 1]
        )
        for _, members in grouped(chunks[inside]):
            members = inside[members]
            wanted, places = np.unique(rows[members], return_inverse=True)
            corner, end = starts[members].min(axis=0), stops[members].max(axis=0)
            box = (*whole(self._lead), *map(slice, corner.tolist(), end.tolist()))
            values = self._cutting.take_box(wanted, box)
            for member, place in zip(members, places, strict=True):
                start, stop = starts[member] - corner, stops[member] - corner
                result[member, ..., *whole(stop - start)] = values[place, ..., *map(slice, start, stop)]
        return {self.name: result}


class Tiles(View):
    """One field's tiles."""

    def __init__(self, blocks: Blocks, rows: int, tiling: Tiling) -> None:
        self.parts, self._blocks, self._tiling, self._length = [blocks], blocks, tiling, rows * tiling.count
        field = blocks.fields[blocks.name]
        self._shape = (*(length or 0 for length in field.shape[: -len(tiling.size)]), *tiling.size)
        self.fields = {blocks.name: replace(field, shape=self._shape)}
        # A run is some rows that share chunks, or else the tiles that begin in one stripe of a row's chunks.
        if 1 < len(blocks.bands) < rows:
            self.chunks = blocks.bands * tiling.count
        else:
            stripes = np.unique(tiling.starts[0] // blocks.stripe, return_index=True)[1]
            firsts = stripes * (tiling.count // len(tiling.starts[0]))
            self.chunks = np.add.outer(np.arange(rows) * tiling.count, firsts).ravel()

    def __len__(self) -> int:
        return self._length

    def route(self, indices: Indices) -> list[tuple[Any, Indices]]:
        return [
            (self._blocks, np.unique(self._blocks.under(self._tiling.origins(indices), self._tiling.size)))
        ]

    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        origins, size, name = self._tiling.origins(indices), self._tiling.size, self._blocks.name
        needed, touched = np.unique(under := self._blocks.under(origins, size), return_inverse=True)
        _, starts, stops = self._blocks.places(needed)
        values, corners, shapes = (
            np.asarray(answers[0].columns[name]),
            starts.tolist(),
            (stops - starts).tolist(),
        )
        result = np.empty((len(indices), *self._shape), values.dtype)
        for tile, corner, blocks in zip(result, origins[:, 1:], touched.reshape(under.shape), strict=True):
            box = tuple(map(slice, corner.tolist(), (corner + size).tolist()))
            for block in set(blocks.tolist()):
                in_tile, in_block = meeting(box, corners[block], shapes[block])
                tile[..., *in_tile] = values[block, ..., *in_block]
        return Rows({name: result}, Form.MAPPING)
