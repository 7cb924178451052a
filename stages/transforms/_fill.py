"""The value of pixels that a transform adds or blanks."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from .._data._columns import Array

Pixel: TypeAlias = float | Sequence[float]
#: A number, one per channel, or a dict of either by field.
Fill: TypeAlias = Pixel | Mapping[str, Pixel]


def check_fill(fill: Fill, fields: tuple[str, ...], name: str = "fill") -> Fill:
    """`fill` as plain numbers and lists. `name` is the argument that it came in."""
    if isinstance(fill, Mapping) and not set(fill) <= set(fields):
        raise ValueError(
            f"{name} names {list(fill)}, but only {list(fields)} are transformed. List all in fields=."
        )
    for field in fields:
        values = _fill_of(fill, field)
        if values.ndim > 1 or values.dtype.kind not in "biuf":
            raise ValueError(f"{name}={fill!r} is no pixel value. Give a number, or one per channel.")
    plain: Fill = dict(fill) if isinstance(fill, Mapping) else np.asarray(fill).tolist()
    return plain


def fit_fill(fill: Fill, field: str, planes: Array, name: str = "fill") -> Array:
    """The fill of `field` in the images' type, shaped to broadcast over their planes."""
    values = _fill_of(fill, field)
    remedy = f"Give this field a value of its own: {name}={{{field!r}: ...}}."
    if values.size not in (1, planes.shape[1]):
        raise ValueError(
            f"{name} has {values.size} values, but field {field!r} has {planes.shape[1]} channel(s). {remedy}"
        )
    with np.errstate(invalid="ignore"):
        typed = values.astype(planes.dtype)
    if planes.dtype.kind in "biu" and (typed != values).any():
        raise ValueError(
            f"{name}={values.tolist()} cannot be held by field {field!r}, which is {planes.dtype}. {remedy}"
        )
    return typed.reshape(-1, 1, 1)


def _fill_of(fill: Fill, field: str) -> Array:
    return np.asarray(fill.get(field, 0) if isinstance(fill, Mapping) else fill)
