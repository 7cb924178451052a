"""Arithmetic in several passes, on a few rows at a time."""

from collections.abc import Iterator

import numpy as np

from .._data._columns import Array

#: Values worked on at a time: few enough that each pass finds the last one's results in the core's cache.
_BLOCK = 2**17


def blocks(rows: Array) -> Iterator[slice]:
    """Runs of whole rows that are small enough for several passes."""
    count = max(1, _BLOCK * len(rows) // max(rows.size, 1))
    return (slice(start, start + count) for start in range(0, len(rows), count))


def put_rounded(target: Array, values: Array) -> None:
    """Write floats, which may be changed, into `target`: to the nearest whole number if it holds those."""
    target[...] = np.rint(values, out=values) if target.dtype.kind in "biu" else values
