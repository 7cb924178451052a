"""Data that is already in memory. It is read where it lies."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ._axes import Dimension, axis_of
from ._columns import Indices, stack, take
from ._named import Fields, NamedReader
from ._parcel import Form, tuple_fields
from ._reader import Reader
from ._variable import ArrayVariable, Variable, lone

_SOURCE = "the given data"
_ARRAYS = (np.ndarray, torch.Tensor)


def arrays_reader(data: object, fields: Fields | None = None, dimension: Dimension = None) -> Reader | None:
    """The reader for an array or tensor, a dict or tuple of them, or a `TensorDataset`; else `None`."""
    # A subclass may change its samples in `__getitem__`.
    if type(data) is TensorDataset and data.tensors and all(map(torch.is_tensor, data.tensors)):
        return TensorsReader(data, fields, dimension)
    columns: Mapping[str, Any]
    if isinstance(data, _ARRAYS):
        variable = _variable("samples", data, dimension)
        form = Form.LONE if fields is None and not variable.dtype.names else Form.MAPPING
        return NamedReader(_SOURCE, lone(variable), fields, form)
    if isinstance(data, tuple) and data and all(isinstance(column, _ARRAYS) for column in data):
        columns = dict(zip(tuple_fields(len(data)), data, strict=True))
        form = Form.TUPLE if fields is None else Form.MAPPING
    elif isinstance(data, dict) and all(isinstance(name, str) for name in data):
        columns, form = data, Form.MAPPING
    else:
        return None
    variables = {name: partial(_variable, name, column, dimension) for name, column in columns.items()}
    return NamedReader(_SOURCE, variables, fields, form)


def is_xarray(data: object) -> bool:
    library = sys.modules.get("xarray")
    return library is not None and isinstance(data, library.Dataset | library.DataArray)


class TensorsReader(NamedReader):
    """A `TensorDataset`, whose tensors may be replaced between two loops."""

    def __init__(self, dataset: TensorDataset, fields: Fields | None, dimension: Dimension) -> None:
        self._dataset, self._chosen = dataset, (fields, dimension)
        self._seen: object = None
        self.follow()

    def follow(self) -> None:
        """Read the tensors that it has now."""
        tensors = tuple(self._dataset.tensors)
        # The variables keep the memory that was seen, so its address is not used again.
        seen = [
            (x.data_ptr(), x.shape, x.stride(), x.dtype) if x.layout == torch.strided else object()
            for x in tensors
        ]
        if seen != self._seen:
            vars(self).update(vars(arrays_reader(tensors, *self._chosen)), _seen=seen)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorsReader, (self._dataset, *self._chosen)


def _variable(name: str, column: object, dimension: Dimension) -> Variable:
    if axis := axis_of(f"{name!r} in {_SOURCE}", dimension, getattr(column, "ndim", 1)):
        if isinstance(column, torch.Tensor):
            column = column.movedim(axis, 0)
        elif isinstance(column, np.ndarray):
            column = np.moveaxis(column, axis, 0)
    if isinstance(column, torch.Tensor):
        try:
            return ArrayVariable(column.detach().numpy())
        except (TypeError, RuntimeError):  # bfloat16, sparse, or on a device
            return _TensorVariable(column.detach())
    if isinstance(column, np.ndarray):
        if np.ma.is_masked(column):
            raise ValueError(
                f"{name!r} is a masked array, whose hidden values would be read as data. "
                "Replace them first, as with array.filled(np.nan)."
            )
        if column.dtype.kind != "O" or not column.ndim:
            return ArrayVariable(np.asarray(column))
        column = column.tolist()
    if isinstance(column, Reader):
        raise TypeError(
            f"{name!r} is a reader, but a field needs an array, a tensor or a list. Pass one part of a "
            f"split, as in parts[{name!r}], or join the fields of readers with merge."
        )
    if not isinstance(column, (list, tuple)):
        raise TypeError(
            f"{name!r} is of type {type(column).__name__}, but a field needs an array, a tensor or a list, "
            "with one row per sample. Convert it, as with np.asarray."
        )
    rows = list(column)
    if rows and np.isscalar(rows[0]) and isinstance(numbers := stack(rows), np.ndarray):
        return ArrayVariable(numbers)
    return ListVariable(rows)


class _TensorVariable(Variable):
    """A tensor that NumPy cannot view. Its rows come as a list of tensors, on its device."""

    dtype = np.dtype(object)
    on_storage = False

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape = tuple(tensor.shape)
        self._tensor = tensor

    def take(self, indices: Indices) -> list[torch.Tensor]:
        return list(self._tensor.index_select(0, torch.tensor(indices, device=self._tensor.device)))


class ListVariable(Variable):
    """Text, arrays that may be ragged, or any other objects."""

    on_storage = False

    def __init__(self, rows: list[Any]) -> None:
        self._rows = rows
        self.shape, self.dtype = (len(rows),), np.dtype(object)
        if all(isinstance(row, str) for row in rows):
            self.dtype = np.dtype(str)
        elif all(isinstance(row, np.ndarray) for row in rows) and len({(r.ndim, r.dtype) for r in rows}) == 1:
            axes = [set(lengths) for lengths in zip(*{row.shape for row in rows}, strict=True)]
            self.shape += tuple(lengths.pop() if len(lengths) == 1 else None for lengths in axes)
            self.dtype = rows[0].dtype

    def take(self, indices: Indices) -> list[Any]:
        return list(take(self._rows, indices))
