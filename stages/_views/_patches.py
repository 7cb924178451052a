"""Tiles of rows that are too large to be samples.

The views under `patches` are built again over the tiles of their leaves, so that no whole row is ever read.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...pipeline._internal import whole_number
from .._data._columns import Indices
from .._data._grids import LEAST_SIDE, Axes
from .._data._parcel import Form
from .._data._reader import Field, Reader, chunks_of, name_of
from .._data._rows import Rows
from .._data._tiling import Tiling
from ._blocks import Blocks, Tiles
from ._joins import Concat, Merge
from ._subsets import Subset
from ._view import View, as_reader, axes_of, fields_of, leaves, overlap_of
from ._windows import TiledWindows, Windows

#: Each reader's blocks, by field and size, so that the patches of a split's parts share a store's cache.
_blocks: WeakKeyDictionary[Reader, dict[tuple[str, tuple[int, ...]], Blocks]] = WeakKeyDictionary()


class Patches(View):
    tiled = True

    def __init__(self, reader: Reader, tiling: Tiling) -> None:
        tiles = _cut(reader, tiling)
        self.parts, self.tiling, self._reader = [tiles], tiling, reader
        self.fields = {name: tiles.fields[name] for name in reader.fields}
        for name, field in reader.fields.items():
            if _lies_on(field, tiling.grid) and self.fields[name].shape[-len(tiling.size) :] != tiling.size:
                raise ValueError(
                    f"size={tiling.size} would cut the windows of {name!r} along their own axis. Give one "
                    "number less, and choose the times with the offsets."
                )
        self.fields["origins"] = Field((1 + len(tiling.size),), np.dtype(np.int64))
        self.packed, self.chunks = tiles.packed, tiles.chunks
        if self.chunks is None and (chunks := chunks_of(reader)) is not None:
            self.chunks = chunks * tiling.count
        self.overlap = overlap_of(reader) * tiling.count + tiling.overlap

    def __len__(self) -> int:
        return len(self.parts[0])

    def axes(self) -> Axes:
        return axes_of(self._reader)

    def route(self, indices: Indices) -> list[tuple[Any, Indices]]:
        return [(self.parts[0], indices)]

    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        columns = answers[0].stacked().columns | {"origins": self.tiling.origins(indices)}
        return Rows({name: columns[name] for name in self.fields}, Form.MAPPING)


def _lies_on(field: Field, grid: tuple[int, ...]) -> bool:
    return field.shape[-len(grid) :] == grid


def _cut(reader: Reader, tiling: Tiling) -> Reader:
    """The reader with a sample for each tile of each row."""
    count = tiling.count
    names = [name for name, field in reader.fields.items() if _lies_on(field, tiling.grid)]
    if not names:
        return Subset(reader, len(reader) * count, partial(_row_of, count))
    if isinstance(reader, Subset):
        tiles = partial(_same_tile, reader._source_indices, count)
        return Subset(_cut(reader.parts[0], tiling), len(reader) * count, tiles)
    if isinstance(reader, Concat | Merge):
        return type(reader)([_cut(part, tiling) for part in reader.parts])
    if isinstance(reader, Windows):
        return TiledWindows(reader, _cut(reader.parts[0], tiling), count)
    parts: list[Reader] = [Tiles(_blocks_of(reader, name, tiling), len(reader), tiling) for name in names]
    if others := [name for name in reader.fields if name not in names]:
        parts.append(_cut(_only(reader, others), tiling))
    return Merge(parts)


def _row_of(count: int, indices: Indices) -> Indices:
    return indices // count


def _same_tile(source_rows: Callable[[Indices], Indices], count: int, indices: Indices) -> Indices:
    return source_rows(indices // count) * count + indices % count


def _blocks_of(reader: Reader, name: str, tiling: Tiling) -> Blocks:
    known = _blocks.setdefault(reader, {}) if reader.on_storage else {}
    if (key := (name, tiling.size)) not in known:
        if (alone := _only(reader, [name])).encodes or not _is_fixed(reader.fields[name]):
            raise _uncuttable(reader)
        known[key] = Blocks(alone, tiling.size)
        known[key].on_local_disk = reader.on_local_disk and not alone.whole_chunks
    return known[key]


def _only(reader: Reader, names: Sequence[str]) -> Reader:
    if (found := reader.only(names)) is None:
        raise _uncuttable(reader)
    return found


def _is_fixed(field: Field) -> bool:
    return None not in field.shape and field.dtype.kind in "biufcmM"


def _uncuttable(reader: Any) -> TypeError:
    return TypeError(
        "patches needs arrays of numbers with one shape, and cannot read parts of the rows of "
        f"{name_of(reader)}. Give it arrays in memory, or open_data of arrays in Zarr, HDF5, netCDF or .npy; "
        "or crop whole rows with transforms.RandomCrop."
    )


def _grid_of(fields: Mapping[str, Field], size: tuple[int, ...], reader: Reader) -> tuple[int, ...]:
    """The last axes of `samples`, or else of the largest field. No other map may be left uncut."""
    count = len(size)
    shapes = {name: [math.inf if n is None else n for n in x.shape] for name, x in fields.items()}
    if not (maps := [name for name, shape in shapes.items() if len(shape) >= count]):
        found = {name: field.shape for name, field in fields.items()}
        raise ValueError(
            f"size={size} needs rows with {count} axes, and the fields have the shapes {found}. The first "
            "axis of an array counts its rows, so store a single map with a first axis of length 1."
        )
    first = "samples" if "samples" in maps else max(maps, key=lambda name: math.prod(shapes[name][-count:]))
    if not _is_fixed(fields[first]):
        raise _uncuttable(next((x for x in leaves(reader) if first in x.fields), reader))
    grid = tuple(map(int, shapes[first][-count:]))
    if any(side > length for side, length in zip(size, grid, strict=True)):
        raise ValueError(
            f"a tile of size={size} does not fit the last axes of {first!r}, which are {grid}. Use a smaller "
            "size; if the channels come last, end it with their number."
        )
    for name, shape in shapes.items():
        if _is_astray(tuple(shape), grid, size):
            raise ValueError(
                f"the field {name!r} has rows of shape {fields[name].shape}, which do not end in the {grid} "
                f"of {first!r}, so it cannot be cut at the same places. Bring it to that grid, or leave it "
                "out with open_data(..., fields=...)."
            )
    return grid


def _is_astray(shape: tuple[float, ...], grid: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether it is a map that does not end in the grid: at another resolution, or with other last axes."""
    count = len(grid)
    if len(shape) < count:
        return len(shape) > 1 and _holds(grid, shape)
    is_map = min(shape[-count:]) >= (LEAST_SIDE if count > 1 else size[0])
    return shape[-count:] != grid and (is_map or _holds(shape, grid))


def _holds(shape: tuple[float, ...], part: tuple[float, ...]) -> bool:
    return any(shape[start : start + len(part)] == part for start in range(len(shape)))


def _sides(name: str, given: Any) -> tuple[int, ...]:
    if not isinstance(given, Sequence | np.ndarray) or not len(given):
        raise TypeError(f"{name} must have a number for each axis to cut, such as (256, 256), not {given!r}")
    return tuple(whole_number(name, side, 1) for side in given)


def patches(reader: Any, size: Sequence[int], *, stride: int | Sequence[int] | None = None) -> Reader:
    """A reader of tiles from the last `len(size)` axes of each row, in row-major order.

    A tile begins at every `stride`, which defaults to `size`, and a last one is moved inward to cover the
    edge. Fields that end in those axes are cut alike, and the others are repeated for each tile. The field
    `origins` holds the row and the tile's corner. Only the chunks that a tile touches are read.
    """
    reader, size = as_reader(reader), _sides("size", size)
    steps = _sides(
        "stride", [stride] * len(size) if np.isscalar(stride) else size if stride is None else stride
    )
    if len(steps) != len(size):
        raise ValueError(
            f"stride={stride} and size={size} differ in length; give a number for each axis to cut"
        )
    if (fields := fields_of(reader)) is None:
        raise _uncuttable(next(leaf for leaf in leaves(reader) if fields_of(leaf) is None))
    if "origins" in fields:
        raise ValueError(
            "the reader has a field 'origins' already, which patches would replace. Take patches only once, "
            "or give it another name with open_data(..., fields=...)."
        )
    return Patches(reader, Tiling(_grid_of(fields, size, reader), size, steps))
