"""Mirroring left and right."""

import math
from collections.abc import Sequence

import numpy as np

from .._data._columns import Array
from ._arguments import probability
from ._planes import as_lines, as_planes
from ._transform import Transform


class RandomHorizontalFlip(Transform):
    """Mirror each sample with probability `p`, in all `fields` or in none."""

    _draws = 1

    def __init__(self, p: float = 0.5, *, fields: str | Sequence[str] = "samples") -> None:
        self.p = probability(p)
        super().__init__(fields)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        planes = as_planes(field, rows)
        chosen = (uniform[0] < self.p).nonzero()[0]
        if len(chosen):
            # Reversing each short line is slow. Reverse everything in one run, then put whole lines back.
            backwards = _reverse(planes.take(chosen, axis=0))
            as_lines(planes)[chosen] = as_lines(backwards)[::-1, ::-1, ::-1]
        return rows


def _reverse(array: Array) -> Array:
    """A copy of a contiguous array with all its axes reversed."""
    flat = array.reshape(-1)
    if array.itemsize > 1:
        return flat[::-1].copy().reshape(array.shape)
    # A change of byte order reverses up to eight pixels at a time.
    word = np.dtype(f"u{math.gcd(flat.size, 8)}")
    return flat.view(word)[::-1].astype(word.newbyteorder()).view(array.dtype).reshape(array.shape)
