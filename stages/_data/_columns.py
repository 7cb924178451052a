"""Samples held by field: one array, or one list, with a row per sample."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ._structures import NUMBERS, are_arrays_of_one_type, is_views, roles_in

Array: TypeAlias = NDArray[Any]
Indices: TypeAlias = NDArray[np.int64]
#: A list holds text, ragged arrays and any other objects.
Column: TypeAlias = Array | list[Any]
Columns: TypeAlias = dict[str, Column]

#: Rows up to this many bytes are copied without letting go of the GIL.
_SMALL_ROW = 2**14
#: torch copies a tensor of fewer values than this without starting a team of threads.
_SERIAL_VALUES = 2**15


def native(array: Array) -> Array:
    """`array` in this machine's byte order, which torch needs."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def snapshot(value: Any) -> Any:
    """A copy of an array or tensor, which may view another field, or a buffer that will be filled again."""
    if isinstance(value, torch.Tensor):
        try:
            value = value.detach().numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, or on a device
            return value.detach().clone()
    return native(np.array(value, order="C")) if isinstance(value, np.ndarray) else value


def take(column: Column, rows: Indices) -> Column:
    """A copy of the given rows."""
    if isinstance(column, np.ndarray):
        return column.take(rows, axis=0)
    return [column[row] for row in rows.tolist()]


def join(parts: Sequence[Column]) -> Column:
    """The parts one after another: an array if all are arrays of one row shape and type, else a list."""
    if len(parts) == 1:
        return parts[0]
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({(array.shape[1:], array.dtype) for array in arrays}) == 1:
        return np.concatenate(arrays)
    return [row for part in parts for row in part]


def stack(column: Column) -> Column:
    """One array, if the rows are numbers or numeric arrays of one shape.

    Ragged numeric rows become a list of arrays. Anything else, such as text, is left as it is.
    The result shares no array with the rows, so it may be changed in place.
    """
    if isinstance(column, np.ndarray) or not column:
        return column
    first = column[0]
    if type(first) is torch.Tensor and (stacked := _stack_tensors(column)) is not None:
        return stacked
    if isinstance(first, NUMBERS) and roles_in(column) == {"number"}:
        numbers = np.array(column)
        return column if numbers.dtype.hasobject else numbers
    if is_views(first) and not are_arrays_of_one_type(first):
        return column  # one array would lose their types
    arrays = []
    for row in column:
        array = _numeric(row)
        if array is None:
            return column
        arrays.append(array)
    if len({(array.shape, array.dtype) for array in arrays}) == 1:
        return native(_stack_alike(arrays))
    # An empty Python list has no type of its own, so it takes that of the other rows.
    typed = next((array.dtype for array in arrays if array.size), arrays[0].dtype)
    arrays = [array if array.size else array.astype(typed) for array in arrays]
    if all(array.shape == arrays[0].shape for array in arrays):
        return native(np.array(arrays))
    return [native(array.copy()) for array in arrays]


def _stack_tensors(rows: list[Any]) -> Array | None:
    """In one call, which takes less time than looking at each row. Types are promoted as torch does."""
    first = rows[0]
    if first.numel() >= _SERIAL_VALUES and all(getattr(x, "dtype", None) is first.dtype for x in rows):
        return None
    if not first.is_cpu:
        return None
    try:
        return np.ascontiguousarray(torch.stack(rows).numpy())
    except (TypeError, RuntimeError):  # ragged, or what NumPy cannot view
        return None


def _stack_alike(rows: list[Array]) -> Array:
    first = rows[0]
    if 0 < first.nbytes <= _SMALL_ROW and all(row.flags.c_contiguous for row in rows):
        # NumPy would let go of the GIL for each row, and queue for it behind every reading thread.
        return np.frombuffer(bytearray().join(rows), first.dtype).reshape(len(rows), *first.shape)  # type: ignore[arg-type]
    return np.array(rows)


def _numeric(row: Any) -> Array | None:
    if type(row) is np.ndarray:
        return row if row.dtype.kind in "biufc" else None
    if isinstance(row, torch.Tensor):
        try:
            return row.numpy()
        except (TypeError, RuntimeError):  # bfloat16, sparse, on a device, or part of a graph
            return None
    if not isinstance(row, (list, *NUMBERS)) and not hasattr(row, "__array__"):
        return None
    try:
        array = np.asarray(row)
    except (TypeError, ValueError, RuntimeError):  # nested lists of unequal lengths, or of other objects
        return None
    return array if array.dtype.kind in "biufc" else None


def type_name(dtype: np.dtype[Any]) -> str:
    return "text" if dtype.kind in "SUT" else str(dtype)
