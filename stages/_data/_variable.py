"""A variable is one stored array, whose first axis counts samples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from ._columns import Array, Column, Indices

#: A part of a row: for each of its axes, a slice with a start and a stop that are in range.
Box: TypeAlias = tuple[slice, ...]


class Variable(ABC):
    """A format subclasses this, sets `shape` and `dtype`, and writes `take`."""

    #: With the samples' axis. `None` marks a length that differs between samples.
    shape: tuple[int | None, ...]
    #: In any byte order. Text has one of NumPy's string types.
    dtype: np.dtype[Any]
    #: How many consecutive rows are cheap to read together, if that matters.
    chunk_rows: int | None = None
    #: The first row of each such run, where they differ in length.
    chunk_starts: Indices | None = None
    #: Whether reading one row costs as much as reading all `chunk_rows`.
    whole_chunks = False
    on_storage = True
    #: Whether its rows are `Encoded` values.
    encodes = False
    #: The names of its axes, where the format has them.
    dimensions: tuple[str, ...] | None = None
    #: Whether all its rows are one stored array, such as a map of the land.
    is_static = False
    #: If version 0.1 gave other values, how to get those.
    earlier_reading: tuple[str, ...] = ()
    #: For stored class numbers, the names that they stand for.
    classes: tuple[str, ...] | None = None
    #: For variables that were packed before they were stored, their boundaries.
    slice_points: tuple[int, ...] | None = None

    @abstractmethod
    def take(self, indices: Indices) -> Column:
        """A copy of the rows, which are in range, in any order, and may repeat. Called on several threads."""

    def take_box(self, indices: Indices, box: Box) -> Array:
        """A copy of that part of at least one row. A format that can read less than whole rows does."""
        return np.asarray(self.take(indices))[:, *box]

    def chunk_shape(self) -> tuple[int, ...]:
        """The parts of a row that `take_box` reads whole. Along an axis with 0, it reads what is asked."""
        return self.row_shape

    def check_row_fits(self, what: str, most: int) -> None:
        if (size := self.row_size * self.dtype.itemsize) > most:
            raise ValueError(
                f"one row of {what} has the shape {self.row_shape} and takes {size:,} bytes, past the limit "
                f"of {most >> 30} GiB for a sample. Cut it into tiles with patches(reader, size)."
            )

    def coded(self) -> tuple[list[str], Array] | None:
        """For text that is held as a few names and each row's place among them, those two."""
        return None

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(length or 0 for length in self.shape[1:])

    @property
    def row_size(self) -> int:
        """The values in one row. A length that differs between samples counts as 1."""
        return math.prod(length for length in self.shape[1:] if length is not None)


#: How to open each variable, by name. Those that no field uses stay unopened, so they cost nothing.
Variables: TypeAlias = Mapping[str, Callable[[], Variable]]


class ArrayVariable(Variable):
    """A NumPy array in memory."""

    on_storage = False

    def __init__(self, array: Array, classes: tuple[str, ...] | None = None, axis: int = 0) -> None:
        array = np.moveaxis(array, axis, 0) if axis else array
        self.shape, self.dtype, self.classes = array.shape, array.dtype, classes
        self._array = array

    def take(self, indices: Indices) -> Array:
        return gather(self._array, indices)

    def take_box(self, indices: Indices, box: Box) -> Array:
        return self._array[:, *box][indices]

    def chunk_shape(self) -> tuple[int, ...]:
        return (0,) * len(self.row_shape)


class Derived(Variable):
    """A variable whose rows are computed from those of `stored`, and so cost as much to read."""

    def __init__(self, stored: Variable) -> None:
        self._stored, self.shape = stored, stored.shape
        self.chunk_rows, self.whole_chunks = stored.chunk_rows, stored.whole_chunks
        self.on_storage, self.is_static = stored.on_storage, stored.is_static


class Pointwise(Derived):
    """Each value comes from the stored one in its place, so a box needs only that box of `stored`."""

    def take_box(self, indices: Indices, box: Box) -> Array:
        count, boxed = len(self._stored.row_shape), copy(self)  # A structure's member may add axes.
        boxed._stored = _Boxed(self._stored, box[:count])
        values: Array = np.asarray(boxed.take(indices))[last(box[count:])]
        return values

    def chunk_shape(self) -> tuple[int, ...]:
        return self._stored.chunk_shape() + self.row_shape[len(self._stored.row_shape) :]


class _Boxed(Derived):
    def __init__(self, stored: Variable, box: Box) -> None:
        super().__init__(stored)
        self.shape, self.dtype, self._box = (stored.shape[0], *extent(box)), stored.dtype, box

    def take(self, indices: Indices) -> Column:
        if not self._box:
            return self._stored.take(indices)
        return np.ascontiguousarray(self._stored.take_box(indices, self._box))


def whole(shape: Iterable[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def last(box: Box) -> tuple[Any, ...]:
    """The index of the box in an array's last axes."""
    return (..., *box)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(edge.stop - edge.start for edge in box)


def meeting(box: Box, corner: Iterable[int], shape: Iterable[int]) -> tuple[Box, Box]:
    """Where `box` meets the array of that shape at that corner: within the first, and within the second."""
    in_box, in_array = [], []
    for edge, first, length in zip(box, corner, shape, strict=True):
        start, stop = max(edge.start, first), min(edge.stop, first + length)
        in_box.append(slice(start - edge.start, stop - edge.start))
        in_array.append(slice(start - first, stop - first))
    return tuple(in_box), tuple(in_array)


class _Member(Pointwise):
    """One column of a structured variable."""

    def __init__(self, records: Variable, name: str) -> None:
        super().__init__(records)
        self.shape += records.dtype[name].shape
        self.dtype, self._name = records.dtype[name].base, name

    def take(self, indices: Indices) -> Array:
        column: Array = np.asarray(self._stored.take(indices))[self._name].copy()
        return column


def lone(variable: Variable) -> Variables:
    """An array without a name: `samples`, or its columns if it is structured."""
    if variable.dtype.names:
        return members(lambda: variable, variable.dtype)
    return {"samples": lambda: variable}


def members(records: Callable[[], Variable], dtype: np.dtype[Any], prefix: str = "") -> Variables:
    """The columns of a structured variable, which is opened once. Nested ones are named `outer/inner`."""
    records = cache(records)

    def column(name: str) -> Variable:
        return _Member(records(), name)

    found: dict[str, Callable[[], Variable]] = {}
    for name in dtype.names or ():
        if dtype[name].base.names:
            found |= members(partial(column, name), dtype[name].base, f"{prefix}{name}/")
        else:
            found[prefix + name] = partial(column, name)
    return found


def gather(array: Array, indices: Indices) -> Array:
    """A C-ordered copy of the given rows."""
    # `take` is the fastest, but first copies the whole of an array that is strided or unaligned.
    if not array.flags.c_contiguous:
        return np.ascontiguousarray(array[indices])
    if not array.flags.aligned:
        rows = array.reshape(len(array), -1).view(np.uint8).take(indices, axis=0)
        return rows.view(array.dtype).reshape(len(indices), *array.shape[1:])
    return array.take(indices, axis=0)
