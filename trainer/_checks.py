"""Checks on the numbers, names, patterns and values that users pass, and how messages show them."""

import difflib
import math
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

import numpy as np
import torch

from ..pipeline._internal import whole_number

_NAMES_SHOWN = 8


def optional_count(name: str, value: object, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def optional_seconds(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"seconds={value!r} is not a number. Pass a number of 0 or more.")
    if not float(value) >= 0:
        raise ValueError(f"seconds={value} is not a length of time. Pass 0 or more.")
    return float(value)


def checked_scale(what: str, scale: object) -> float:
    if isinstance(scale, bool) or not isinstance(scale, Real):
        raise TypeError(f"{what} is {scale!r}, which cannot scale a loss. Pass a plain number.")
    if not math.isfinite(scale):
        raise ValueError(f"{what} is {scale}, which would ruin the gradient. Pass a finite number.")
    return float(scale)


def check_name(name: object, of: str) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ValueError(f"name={name!r} cannot label a {of}. Pass printable text.")


def fitted(values: Any, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The values in that type. Nothing is broadcast, and no imaginary part or fraction is dropped."""
    if not isinstance(values, torch.Tensor):
        array = np.asarray(values)
        if array.dtype.kind not in "biufc":
            raise ValueError(f"the values are of type {array.dtype}. Pass a tensor or an array of numbers.")
        values = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    if tuple(values.shape) != tuple(shape) or not torch.can_cast(values.dtype, dtype):
        raise ValueError(
            f"the values are {type_and_shape(values.dtype, values.shape)}, but the weight is "
            f"{type_and_shape(dtype, shape)}. Reshape or convert them."
        )
    tensor: torch.Tensor = values.detach().to(dtype)
    return tensor


def matches(patterns: Collection[str], names: Collection[str]) -> list[str]:
    """The names that fit a shell pattern, or lie in a submodule that does. Each pattern must match."""
    found: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{pattern!r} is not a pattern. Pass text such as 'encoder.*' or '*.bias'.")
        own = {x for x in names if x == pattern or fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}.*")}
        if not own:
            raise ValueError(f"{pattern!r} matches no weight, so it would do nothing. {hint(pattern, names)}")
        found |= own
    return [name for name in names if name in found]


def hint(mistyped: object, names: Collection[str]) -> str:
    if near := difflib.get_close_matches(str(mistyped), names):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"The names are: {some(names)}."


def type_and_shape(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')} of shape {tuple(shape)}"


def some(names: Iterable[object]) -> str:
    """The first few, quoted."""
    listed = list(names)
    more = f" and {len(listed) - _NAMES_SHOWN:,} more" if len(listed) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, listed[:_NAMES_SHOWN])) + more or "none"
