"""Several variables as one field: side by side, or as channels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._columns import Array, Indices
from ._variable import Variable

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
                    f"for each sample (type {part.dtype}, shape {part.shape}). Give it a field of its own."
                )
        self._source, self._parts = source, parts
        self.shape = (parts[0][1].shape[0], sum(part.row_size for _, part in parts))
        self.dtype = np.result_type(*{part.dtype for _, part in parts})

    def take(self, indices: Indices) -> Array:
        flat = [rows.reshape(len(rows), math.prod(rows.shape[1:])) for rows in self._rows(indices)]
        return np.concatenate(flat, axis=1, dtype=self.dtype)

    def _rows(self, indices: Indices) -> list[Array]:
        found = []
        for name, part in self._parts:
            rows = np.asarray(part.take(indices), part.dtype)
            check_digits(rows, self.dtype, f"{name!r} in {self._source}", "Give it a field of its own.")
            found.append(rows.reshape(len(indices), *(size or 0 for size in part.shape[1:])))
        return found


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
