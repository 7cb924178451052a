"""Samples that lie along another axis than the first.

Each kind of stored variable takes the `axis` that counts samples, since only it can read such rows cheaply.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ._columns import Array, Indices
from ._reader import listed
from ._variable import Box, Derived, Variable

T = TypeVar("T")

#: The option `dimension`: an axis's name or number.
Dimension: TypeAlias = str | int | None


def axis_of(what: str, dimension: Dimension, count: int, names: Sequence[str] = ()) -> int:
    """Which of the `count` axes of the array `what` counts its samples."""
    if dimension is None or not count:  # A single value is refused later, as such.
        return 0
    if isinstance(dimension, str) and dimension in names:
        return names.index(dimension)
    if isinstance(dimension, Integral) and not isinstance(dimension, bool) and -count <= dimension < count:
        return int(dimension) % count
    has = f"the dimensions {listed(names)}" if any(names) else f"{count} dimensions with no names"
    raise ValueError(
        f"{what} has {has}, so dimension={dimension!r} cannot count its samples. Give the name or number "
        "of an axis that it has, or leave the array out with fields=."
    )


def to_front(items: Sequence[T], axis: int) -> tuple[T, ...]:
    """A shape, or anything else with an item for each axis, with that of `axis` first."""
    return (*items[axis : axis + 1], *items[:axis], *items[axis + 1 :])


def stored_order(rows: Indices | slice, box: Box, axis: int) -> tuple[Any, ...]:
    """The index of that part of the rows, in an array whose `axis` counts them."""
    return (*(box[:axis] or [slice(None)] * axis), rows, *box[axis:])


class Turned(Derived):
    """`stored` with each sample's axes in another order. `order` is as for `transpose`, and starts with 0."""

    def __init__(self, stored: Variable, order: Sequence[int]) -> None:
        super().__init__(stored)
        self.shape, self.dtype = tuple(stored.shape[axis] for axis in order), stored.dtype
        self._order = tuple(order)

    def take(self, indices: Indices) -> Array:
        return np.ascontiguousarray(np.transpose(self._stored.take(indices), self._order))
