"""Mirroring images."""

import math

import numpy as np

from .._data._columns import Array
from ._arguments import Fields, probability
from ._geometry import Geometric, as_lines


class _Flip(Geometric):
    _draws = 1
    _picks_places = False

    def __init__(self, p: float = 0.5, *, fields: Fields = "samples") -> None:
        self.p = probability(p)
        super().__init__(fields=fields)


class RandomVerticalFlip(_Flip):
    """Turn each sample upside down with probability `p`, in all `fields` or in none."""

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        lines, chosen = as_lines(planes), uniform[0] < self.p
        lines[chosen] = lines[chosen, :, ::-1]
        return planes


class RandomHorizontalFlip(_Flip):
    """Mirror each sample with probability `p`, in all `fields` or in none."""

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        chosen = (uniform[0] < self.p).nonzero()[0]
        if len(chosen):
            # Reversing each short line is slow. Reverse everything in one run, then put whole lines back.
            backwards = _reverse(planes.take(chosen, axis=0))
            as_lines(planes)[chosen] = as_lines(backwards)[::-1, ::-1, ::-1]
        return planes


def _reverse(array: Array) -> Array:
    """A copy of a contiguous array with all its axes reversed."""
    flat = array.reshape(-1)
    if array.itemsize > 1:
        return flat[::-1].copy().reshape(array.shape)
    # A change of byte order reverses up to eight pixels at a time.
    word = np.dtype(f"u{math.gcd(flat.size, 8)}")
    return flat.view(word)[::-1].astype(word.newbyteorder()).view(array.dtype).reshape(array.shape)
