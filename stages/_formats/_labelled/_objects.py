"""xarray's `Dataset` and `DataArray`, whose values are decoded already."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..._data._axes import Dimension, stored_order, to_front
from ..._data._columns import Array, Indices
from ..._data._named import Fields
from ..._data._reader import Reader
from ..._data._variable import ArrayVariable, Box, Variable
from .._files import RUN_BYTES
from .._versions import FileVersion
from ._arrays import Labelled, data_arrays
from ._decoding import xarray
from ._library import guard_forks
from ._reader import labelled_reader


def open_xarray(
    data: Any, fields: Fields | None, *, dimension: Dimension = None, coordinates: bool = True
) -> Reader:
    source = f"the given {type(data).__name__}"
    if isinstance(data, xarray().DataArray):
        data = data.to_dataset(name="samples" if data.name is None or data.name in data.coords else data.name)
    named = {"coordinates": " ".join(map(str, data.coords))}
    arrays = {
        str(name): Labelled(
            tuple(map(str, variable.dims)),
            {**variable.encoding, **variable.attrs, **named},
            partial(_variable, variable.to_base_variable()),
            _has_dates(variable),
            None if variable.ndim else variable.to_numpy,
        )
        for name, variable in data.variables.items()
    }
    names = [name for name in data_arrays(arrays, {}) if name not in data.coords] or list(arrays)
    return labelled_reader(
        source, arrays, names, fields, data.attrs, dimension=dimension, coordinates=coordinates
    )


def _has_dates(variable: Any) -> bool:
    if variable.dtype.kind == "O" and variable.ndim < 2 and variable.size:
        return hasattr(variable[(0,) * variable.ndim].values.item(), "calendar")
    return bool(variable.dtype.kind == "M")


def _variable(variable: Any, axis: int) -> Variable:
    if variable.dtype.kind == "O":
        values = variable.values
        is_text = all(isinstance(value, str) for value in values.flat)
        return ArrayVariable(values.astype(np.dtypes.StringDType()) if is_text else values, axis=axis)
    if variable._in_memory or not variable.ndim:
        return ArrayVariable(variable.values, axis=axis)
    return _Lazy(variable, axis)


class _Lazy(Variable):
    """An array that xarray reads from a file, or that dask computes."""

    def __init__(self, variable: Any, axis: int) -> None:
        self.shape = to_front(variable.shape, axis)
        self.dtype, self._variable, self._axis = variable.dtype, variable, axis
        preferred = variable.encoding.get("preferred_chunks", {})
        stored = preferred.get(variable.dims[axis])
        self.whole_chunks = bool(variable.chunks or stored)
        rows = max(1, RUN_BYTES // max(1, self.row_size * self.dtype.itemsize))
        self.chunk_rows = stored if isinstance(stored, int) else rows
        if variable.chunks:
            starts = np.unique(np.cumsum([0, *variable.chunks[axis]]))
            self.chunk_starts = starts[:-1]
        sides = [
            np.max(x, initial=0) for x in variable.chunks or [preferred.get(x, 0) for x in variable.dims]
        ]
        self._chunk = to_front(list(map(int, sides)), axis)[1:]
        path = Path(str(variable.encoding.get("source", "")))
        self._file = FileVersion.of(path) if path.is_file() else nullcontext()
        guard_forks()

    def cache_facts(self) -> NoReturn:
        raise TypeError("xarray does not say what its lazy arrays are made from, as open_data of a path does")

    def take(self, indices: Indices) -> Array:
        if not len(indices):
            return np.empty((0, *self.row_shape), self.dtype)
        return self.take_box(indices, ())

    def chunk_shape(self) -> tuple[int, ...]:
        return self._chunk

    def take_box(self, indices: Indices, box: Box) -> Array:
        guard_forks()  # This may be another process than the one that made the reader.
        rows, places = np.unique(indices, return_inverse=True)
        chosen = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
        with self._file:
            # On this thread: a loader has its own, and dask's pool does not survive a fork.
            found = self._variable[stored_order(chosen, box, self._axis)].compute(scheduler="synchronous")
        return np.ascontiguousarray(np.moveaxis(found.values, self._axis, 0)[places])
