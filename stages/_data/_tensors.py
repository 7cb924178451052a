"""Turning columns into what a model takes."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ._columns import Array, Columns, stack
from ._parcel import Form


def to_tensors(value: Any) -> Any:
    """A tensor for numbers, and a list for text and ragged rows. Nested samples are batched by place."""
    if isinstance(value, np.ndarray):
        return _from_array(value)
    if not isinstance(value, list) or not value:
        return value
    first = value[0]
    if isinstance(first, Mapping) and all(isinstance(x, Mapping) and x.keys() == first.keys() for x in value):
        return {key: to_tensors(stack([row[key] for row in value])) for key in first}
    if isinstance(first, tuple) and all(isinstance(x, tuple) and len(x) == len(first) for x in value):
        return tuple(to_tensors(stack(list(place))) for place in zip(*value, strict=True))
    if isinstance(first, torch.Tensor) and all(getattr(x, "shape", None) == first.shape for x in value):
        return torch.stack(value)
    if np.isscalar(first) and isinstance(numbers := stack(value), np.ndarray):
        return _from_array(numbers)
    return [_from_row(row) for row in value]


def _from_array(array: Array) -> Any:
    if array.dtype.kind not in "biufc":
        return list(array) if array.dtype.kind in "mM" else array.tolist()
    if not (array.flags.carray and array.dtype.isnative) or min((0, *array.strides)) < 0:
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _from_row(row: Any) -> Any:
    # An array in a list may be the reader's own.
    return _from_array(row.copy()) if isinstance(row, np.ndarray) else row


def to_samples(columns: Columns, form: Form) -> list[Any]:
    """The list of samples that a `collate_fn` takes."""
    if form is Form.WHOLE:
        return list(columns["samples"])
    values = [_from_array(x) if isinstance(x, np.ndarray) else map(_from_row, x) for x in columns.values()]
    rows = list(zip(*values, strict=True))
    if form is Form.TUPLE:
        return rows
    if form is Form.LONE and len(columns) == 1:
        return [row[0] for row in rows]
    return [dict(zip(columns, row, strict=True)) for row in rows]


def without_rows(batch: Any) -> Any:
    """A batch of one sample, less that sample. What has no row per sample stays."""
    if isinstance(batch, np.ndarray | torch.Tensor):
        return batch[:0] if batch.shape[:1] == (1,) else batch
    if type(batch) is dict:
        return {name: _column_without_rows(column) for name, column in batch.items()}
    return map_tensors(without_rows, batch)


def _column_without_rows(column: Any) -> Any:
    if not (isinstance(column, list) and len(column) == 1):
        return without_rows(column)
    batched = to_tensors(column)
    if isinstance(batched, dict):
        return {name: _column_without_rows(inner) for name, inner in batched.items()}
    return [] if isinstance(batched, list) else without_rows(batched)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it, through containers and objects' attributes."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the host
        data, order, inverse = map_tensors(function, (value[0], *value[2:]))
        return PackedSequence(data, value.batch_sizes, order, inverse)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        result: Any = copy(value) if hasattr(value, "__setitem__") else {}
        for key, item in value.items():
            result[key] = map_tensors(function, item)
        return result
    if any(isinstance(item, torch.Tensor) for item in getattr(value, "__dict__", {}).values()):
        value = copy(value)
        vars(value).update(map_tensors(function, vars(value)))
    return value
