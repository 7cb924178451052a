"""What the augmentations share."""

from collections.abc import Iterator

import numpy as np

from .._columns import Array
from ._images import as_planes, check_same_size

#: Values worked on at a time: few enough that each pass finds the last one's results in the core's cache.
_BLOCK = 2**17


def blocks(rows: Array) -> Iterator[slice]:
    """Runs of whole rows that are small enough for several passes."""
    count = max(1, _BLOCK * len(rows) // max(rows.size, 1))
    return (slice(start, start + count) for start in range(0, len(rows), count))


def between(ends: tuple[float, float], uniform: Array) -> Array:
    """Draws from 0..1 moved to a range."""
    return ends[0] + (ends[1] - ends[0]) * uniform


def put_rounded(target: Array, values: Array) -> None:
    """Write floats, which may be changed, into `target`: to the nearest whole number if it holds those."""
    target[...] = np.rint(values, out=values) if target.dtype.kind in "biu" else values


def require_one_size(arrays: dict[str, Array]) -> None:
    """Raise unless a place in one field's images is the same place in the others'."""
    if len({rows.shape[-2:] for rows in arrays.values()}) > 1:
        check_same_size({name: as_planes(name, rows).shape[2:] for name, rows in arrays.items()})
