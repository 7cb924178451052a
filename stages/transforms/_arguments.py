"""The kinds of argument that several transforms take."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .._data._columns import Array

#: One field, or several.
Fields: TypeAlias = str | Sequence[str]


def field_names(fields: Fields) -> tuple[str, ...]:
    return (fields,) if isinstance(fields, str) else tuple(fields)


def probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"p={p!r} is not a probability. Give a number from 0 to 1.")
    return p


def pixel_counts(name: str, value: int | Sequence[int], *, count: int, least: int) -> tuple[int, ...]:
    """`count` numbers of pixels, repeating those given."""
    given = np.atleast_1d(value)
    if given.shape not in ((1,), (2,), (count,)) or given.dtype.kind not in "iu" or given.min() < least:
        lengths = "2" if count == 2 else f"2 or {count}"
        raise ValueError(
            f"{name}={value!r} is not a number of pixels. Give an integer of {least} or more, "
            f"or {lengths} of them."
        )
    return tuple(np.resize(given, count).tolist())


def crop_size(size: int | Sequence[int]) -> tuple[int, ...]:
    """(height, width), or a volume's (depth, height, width)."""
    return pixel_counts("size", size, count=3, least=1)[: max(np.size(size), 2)]


def pair(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
    """Two finite numbers from `low` to `high`."""
    given = np.asarray(value)
    numbers = given.shape == (2,) and given.dtype.kind in "iuf" and np.isfinite(given).all()
    if not numbers or given.min() < low or given.max() > high:
        limits = "" if low == -math.inf else f", each from {low:g} to {high:g}"
        raise ValueError(f"{name}={value!r} cannot be used. Give two finite numbers{limits}.")
    return float(given[0]), float(given[1])


def interval(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> tuple[float, float]:
    """The ends of a range to draw from."""
    least, most = pair(name, value, low, high)
    if least > most:
        raise ValueError(f"{name}={value!r} is an empty range. Give (least, most).")
    return least, most


def positive_interval(name: str, value: object) -> tuple[float, float]:
    least, most = interval(name, value)
    if least <= 0:
        raise ValueError(f"{name}={value!r} is a range of factors, which must be above 0.")
    return least, most


def spread(
    name: str, value: object, centre: float = 0, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    """A range given by its ends, or by how far it reaches on each side of `centre`."""
    given = np.asarray(value)
    if given.ndim or given.dtype.kind not in "iuf":
        return interval(name, value, low, high)
    reach = float(given)
    if not (math.isfinite(reach) and 0 <= reach <= high):
        raise ValueError(f"{name}={value!r} is no range. Give a number from 0 to {high:g}, or (least, most).")
    return max(centre - reach, low), centre + reach


def between(ends: tuple[float, float], uniform: Array) -> Array:
    """Draws from 0..1 moved to a range."""
    return ends[0] + (ends[1] - ends[0]) * uniform
