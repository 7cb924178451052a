"""Several variables as one field: side by side, or as channels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._columns import Array, Indices, type_name
from ._variable import Box, Variable, extent

_NUMBERS = "biufc"
#: Up to here, a float64 holds every whole number.
_EXACT = 2**53


def check_digits(values: Array, dtype: np.dtype[Any], what: str, remedy: str) -> None:
    """NumPy promotes 64-bit integers to a float that has fewer digits."""
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8 and dtype.kind in "fc":
        for value in values[(values > _EXACT) | (values < -_EXACT)].tolist():
            if float(value) != value:
                raise ValueError(
                    f"{what} holds {value}, which as {dtype} would be {float(value):.0f}. {remedy}"
                )


class Packed(Variable):
    """Several variables, flattened and side by side, in the type that NumPy promotes them to."""

    def __init__(self, source: str, parts: Sequence[tuple[str, Variable]]) -> None:
        for name, part in parts:
            if part.dtype.kind not in _NUMBERS or None in part.shape:
                raise TypeError(
                    f"{name!r} in {source} cannot be packed: it does not hold the same count of numbers "
                    f"for each sample (type {type_name(part.dtype)}, shape {part.shape}). "
                    "Give it a field of its own."
                )
        self._source, self._parts = source, parts
        self.shape = (parts[0][1].shape[0], sum(part.row_size for _, part in parts))
        self.dtype = np.result_type(*{part.dtype for _, part in parts})
        self.on_storage = any(part.on_storage for _, part in parts)
        self.whole_chunks = any(part.whole_chunks for _, part in parts)
        largest = max((part for _, part in parts), key=lambda part: (part.whole_chunks, part.row_size))
        self.chunk_rows, self.chunk_starts = largest.chunk_rows, largest.chunk_starts

    def take(self, indices: Indices) -> Array:
        flat = [rows.reshape(len(rows), math.prod(rows.shape[1:])) for rows in self._rows(indices)]
        return np.concatenate(flat, axis=1, dtype=self.dtype)

    def _rows(self, indices: Indices) -> list[Array]:
        return [
            self._exact(name, np.asarray(part.take(indices), part.dtype)).reshape(
                len(indices), *part.row_shape
            )
            for name, part in self._parts
        ]

    def _exact(self, name: str, rows: Array) -> Array:
        check_digits(rows, self.dtype, f"{name!r} in {self._source}", "Give it a field of its own.")
        return rows


class Stacked(Packed):
    """Variables on one grid, as channels. One with further axes, such as levels, gives a channel for each."""

    def __init__(self, source: str, parts: Sequence[tuple[str, Variable]]) -> None:
        super().__init__(source, parts)
        variables = [part for _, part in parts]
        named = all(part.dimensions for part in variables)
        sizes = [_sizes(part, named) for part in variables]
        if (grid := _grid(variables, sizes, named)) is None:
            found = "; ".join(
                f"{name!r} has the shape {part.shape}" + (f" along {part.dimensions}" if named else "")
                for name, part in parts
            )
            raise ValueError(
                f"these arrays in {source} cannot be channels of one field, since they do not lie on one "
                f"grid: {found}. Give them fields of their own."
            )
        #: For each part, the order of its axes and then its shape as channels, with 1 where it is repeated.
        self._layouts = []
        self._sizes, self._grid = sizes, grid
        for own in sizes:
            further = [axis for axis in own if axis not in grid]
            order = [1 + list(own).index(axis) for axis in (*further, *grid) if axis in own]
            shape = (math.prod(own[axis] for axis in further), *(own.get(axis, 1) for axis in grid))
            self._layouts.append(((0, *order), shape))
        self._row_shape = (sum(shape[0] for _, shape in self._layouts), *grid.values())
        self.shape = (self.shape[0], *self._row_shape)

    def take(self, indices: Indices) -> Array:
        result, start = np.empty((len(indices), *self._row_shape), self.dtype), 0
        for rows, (order, shape) in zip(self._rows(indices), self._layouts, strict=True):
            result[:, start : start + shape[0]] = rows.transpose(order).reshape(len(rows), *shape)
            start += shape[0]
        return result

    def take_box(self, indices: Indices, box: Box) -> Array:
        edges, channels = dict(zip(self._grid, box[1:], strict=True)), []
        for (name, part), own, (order, shape) in zip(self._parts, self._sizes, self._layouts, strict=True):
            its_box = tuple(edges.get(axis, slice(0, size)) for axis, size in own.items())
            rows = self._exact(
                name, part.take_box(indices, its_box) if own else np.asarray(part.take(indices))
            )
            lengths = (edge.stop - edge.start if axis in own else 1 for axis, edge in edges.items())
            rows = rows.transpose(order).reshape(len(indices), shape[0], *lengths)
            channels.append(np.broadcast_to(rows, (*rows.shape[:2], *extent(box[1:]))))
        return np.concatenate(channels, axis=1, dtype=self.dtype)[:, box[0]]

    def chunk_shape(self) -> tuple[int, ...]:
        chunks = [
            dict(zip(own, part.chunk_shape(), strict=True))
            for (_, part), own in zip(self._parts, self._sizes, strict=True)
            if self._grid.keys() <= own.keys()
        ]
        return (self._row_shape[0], *(max((x[axis] for x in chunks), default=0) for axis in self._grid))


def _sizes(part: Variable, named: bool) -> dict[Any, int]:
    """A sample's axes. Without names, they are matched from the last."""
    names = (part.dimensions or ())[1:] if named else range(1 - len(part.shape), 0)
    return {name: size or 0 for name, size in zip(names, part.shape[1:], strict=True)}


def _grid(parts: Sequence[Variable], sizes: Sequence[dict[Any, int]], named: bool) -> dict[Any, int] | None:
    """The axes that the parts share, if they make a grid."""
    if named and len({(part.dimensions or ())[0] for part in parts}) > 1:
        return None
    if all(own == sizes[0] for own in sizes):
        return sizes[0]
    # A number for each sample, or a latitude for each row of the grid, is spread over it.
    spread = [named and len(own) <= part.is_static for part, own in zip(parts, sizes, strict=True)]
    maps = [own for own, is_spread in zip(sizes, spread, strict=True) if not is_spread] or sizes
    grid = {axis: size for axis, size in maps[0].items() if all(axis in own for own in maps)}
    if any(own.get(axis, size) != size for own in sizes for axis, size in grid.items()):
        return None
    if any(is_spread and own.keys() - grid.keys() for own, is_spread in zip(sizes, spread, strict=True)):
        return None
    if named and grid in maps:
        return grid
    # Staggered grids share some axes too, but not the last two.
    return grid if len(grid) > 1 and all(set(list(own)[-len(grid) :]) == set(grid) for own in maps) else None
