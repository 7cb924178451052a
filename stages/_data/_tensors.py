"""Turning columns into what a model takes."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ._columns import Array, Columns, stack
from ._parcel import Form, Mould
from ._returned import Returned, checked_samples
from ._rows import stack_rows
from ._structures import attributes_of, first_views, is_views, rebuilt, role_of, transposed


class _Batched(list[Any]):
    """In a column's place, a list that has a batch for each view, and not a row for each sample."""


def to_tensors(value: Any, form: Form | Mould = Form.MAPPING) -> Any:
    """A tensor for numbers, and a list for text and ragged rows. Nested samples are batched by place."""
    if isinstance(value, np.ndarray):
        return _from_array(value)
    if isinstance(value, _Batched):
        return list(value)
    if not isinstance(value, list) or not value:
        return value
    first = value[0]
    if (parts := _parts(value, form)) is not None:
        return rebuilt(first, {key: to_tensors(part, form) for key, part in parts.items()})
    if isinstance(first, torch.Tensor) and all(getattr(x, "shape", None) == first.shape for x in value):
        return torch.stack(value)
    if np.isscalar(first) and isinstance(numbers := stack(value), np.ndarray):
        return _from_array(numbers)
    if isinstance(form, Mould) and first_views(value):  # lists of different lengths
        return [_from_row(row) for row in stack(value)]
    return [_from_row(row) for row in value]


def _parts(rows: list[Any], form: Form | Mould) -> Columns | None:
    """A column for each part of the rows, if they are containers that agree.

    The lists and objects in a reader's own columns, such as a table's or a JSON file's, stay rows.
    """
    kind: type = type(rows[0])
    role, whole = role_of(kind), isinstance(form, Mould)
    nested = role in ("mapping", "tuple") or (whole and (role == "dataclass" or is_views(rows[0])))
    if not nested or (parts := transposed(rows)) is None:
        return None
    if not whole:
        return {key: stack(part) for key, part in parts.items()}
    return {key: part if first_views(part) else stack_rows(part) for key, part in parts.items()}


def batch_nested(column: Any, form: Form | Mould) -> Any:
    """`to_tensors` ahead of time, if the rows are containers. It leaves the result as it is."""
    if type(column) is not list or not column or (parts := _parts(column, form)) is None:
        return column
    return _marked(rebuilt(column[0], {key: to_tensors(part, form) for key, part in parts.items()}))


def _marked(batched: Any) -> Any:
    return _Batched(batched) if isinstance(batched, list) else batched


def _from_array(array: Array) -> Any:
    if array.dtype.kind not in "biufc":
        return list(array) if array.dtype.kind in "mM" else array.tolist()
    if not (array.flags.carray and array.dtype.isnative) or (array.ndim and min(array.strides) < 0):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def _from_row(row: Any) -> Any:
    # An array in a list may be the reader's own.
    return _from_array(row.copy()) if isinstance(row, np.ndarray) else row


def to_samples(columns: Columns, form: Form | Mould) -> Any:
    """The list of samples that a `collate_fn` takes."""
    if form is Form.WHOLE:
        column = columns["samples"]
        return column.result if isinstance(column, Returned) else checked_samples(column)
    values: dict[str, Any] = {}
    for name, x in (form.with_views_apart(columns) if isinstance(form, Mould) else columns).items():
        values[name] = _from_array(x) if isinstance(x, np.ndarray) else map(_from_row, x)
        if isinstance(form, Mould) and form.has_stacked_views(name, x):
            values[name] = map(list, values[name])
    rows = list(zip(*values.values(), strict=True))
    if form.base is Form.LONE and len(columns) == 1:
        return [row[0] for row in rows]
    if form.base is Form.TUPLE and getattr(form, "example", None) is None:
        return rows
    return [as_sample(dict(zip(columns, row, strict=True)), form) for row in rows]


def as_sample(values: dict[str, Any], form: Form | Mould) -> Any:
    if isinstance(form, Mould) and (own := form.cast(values)) is not None:
        return own
    return tuple(values.values()) if form.base is Form.TUPLE else values


def without_rows(batch: Any, form: Form | Mould = Form.MAPPING) -> Any:
    """A batch of one sample, less that sample. What has no row per sample stays."""
    if isinstance(batch, np.ndarray | torch.Tensor):
        return batch[:0] if batch.shape[:1] == (1,) else batch
    if type(batch) is dict:
        return {name: _column_without_rows(x, form.of(name), _marked) for name, x in batch.items()}
    return map_tensors(without_rows, batch)


def _column_without_rows(column: Any, form: Form | Mould, mark: Callable[[Any], Any] = lambda x: x) -> Any:
    if not (isinstance(column, list) and len(column) == 1):
        return without_rows(column)
    if (parts := _parts(column, form)) is not None:
        emptied = {key: to_tensors(x) if isinstance(x, np.ndarray) else x for key, x in parts.items()}
        return mark(rebuilt(column[0], {key: _column_without_rows(x, form) for key, x in emptied.items()}))
    batched = to_tensors(column)
    return [] if isinstance(batched, list) else without_rows(batched)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it, through containers and objects' attributes."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch_sizes must stay on the host
        data, order, inverse = map_tensors(function, (value[0], *value[2:]))
        return PackedSequence(data, value.batch_sizes, order, inverse)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), [map_tensors(function, item) for item in value])
    if isinstance(value, tuple | list):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, Mapping):
        return rebuilt(value, {key: map_tensors(function, item) for key, item in value.items()})
    kind: type = type(value)
    if role_of(kind) == "dataclass":
        return rebuilt(value, map_tensors(function, attributes_of(value)))
    if any(isinstance(item, torch.Tensor) for item in getattr(value, "__dict__", {}).values()):
        value = copy(value)
        vars(value).update(map_tensors(function, vars(value)))
    return value
