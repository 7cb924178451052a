"""Mirroring images and volumes."""

import math

import numpy as np

from .._data._columns import Array
from ._arguments import Fields, probability
from ._geometry import Geometric, as_lines


class _Flip(Geometric):
    _draws = 1
    _picks_places = False

    def __init__(self, p: float = 0.5, *, fields: Fields | None = None) -> None:
        self.p = probability(p)
        super().__init__(fields=fields)


class RandomVerticalFlip(_Flip):
    """Turn each sample upside down with probability `p`, in all `fields` or in none."""

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        return _turn_over(planes, uniform[0] < self.p)


class RandomHorizontalFlip(_Flip):
    """Mirror each sample with probability `p`, in all `fields` or in none."""

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        return _mirror(planes, uniform[0] < self.p)


class RandomFlip(_Flip):
    """Reverse an `axis` of each sample with probability `p`: -1 is the width, -2 the height, -3 the depth."""

    def __init__(self, axis: int, p: float = 0.5, *, fields: Fields | None = None) -> None:
        if not isinstance(axis, int | np.integer) or axis >= 0:
            raise ValueError(
                f"axis={axis!r} does not count from the end, so it could be another axis in a mask than in "
                "its image. Give -1 for the width, -2 for the height or -3 for the depth."
            )
        self.axis = int(axis)
        self._axes = max(-self.axis, 2)
        super().__init__(p, fields=fields)

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        if self.axis < -2:
            return planes
        return (_mirror if self.axis == -1 else _turn_over)(planes, uniform[0] < self.p)

    def _move_in_depth(self, field: str, slabs: Array, uniform: Array) -> Array:
        return _turn_over(slabs, uniform[0] < self.p)


def _turn_over(planes: Array, chosen: Array) -> Array:
    lines = as_lines(planes)
    lines[chosen] = lines[chosen, :, ::-1]
    return planes


def _mirror(planes: Array, chosen: Array) -> Array:
    if len(rows := chosen.nonzero()[0]):
        # Reversing each short line is slow. Reverse everything in one run, then put whole lines back.
        backwards = _reverse(planes.take(rows, axis=0))
        as_lines(planes)[rows] = as_lines(backwards)[::-1, ::-1, ::-1]
    return planes


def _reverse(array: Array) -> Array:
    """A copy of a contiguous array with all its axes reversed."""
    flat = array.reshape(-1)
    if array.itemsize > 1:
        return flat[::-1].copy().reshape(array.shape)
    # A change of byte order reverses up to eight pixels at a time.
    word = np.dtype(f"u{math.gcd(flat.size, 8)}")
    return flat.view(word)[::-1].astype(word.newbyteorder()).view(array.dtype).reshape(array.shape)
