"""Users' values as tensors that fit a weight, and how tensors and names appear in messages."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

_NAMES_SHOWN = 8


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


def type_and_shape(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')} of shape {tuple(shape)}"


def some(names: Iterable[object]) -> str:
    """The first few, quoted."""
    listed = list(names)
    more = f" and {len(listed) - _NAMES_SHOWN:,} more" if len(listed) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, listed[:_NAMES_SHOWN])) + more or "none"
