"""Datasets with an axis that counts samples: how each is read."""

import contextlib
import importlib
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._data._axes import stored_order, to_front
from ..._data._columns import Array, Indices
from ..._data._variable import ArrayVariable, Box, Variable, last
from .._files import RUN_BYTES, Layout
from .._mapped import MappedVariable
from ._chunks import MOST_SAMPLE_BYTES, Chunked, runs
from ._elsewhere import Elsewhere
from ._files import File, Held, check_stored_elsewhere, h5py
from ._filters import Filter, can_undo


def stored_rows(file: File, name: str, dataset: Any, axis: int = 0) -> Variable:
    """The dataset's values as h5py gives them, by the fastest way that is sure to give the same."""
    what = f"{name.lstrip('/')!r} in {file.source}"
    if not dataset.shape:
        return ArrayVariable(np.zeros(()))  # The reader refuses it, as it does any single value.
    check_stored_elsewhere(dataset)
    settings = dataset.id.get_create_plist()
    filters = [Filter(*settings.get_filter(place)[:3:2]) for place in range(settings.get_nfilters())]
    if _is_laid_out_as_numpy(dataset) and not settings.get_external_count():
        filename = Path(dataset.file.filename)
        home = file if filename == file.path else File.of(filename)
        if dataset.chunks and can_undo(filters) and _has_true_chunk_list(dataset):
            return Chunked(file, home, name, dataset, filters, what, axis)
        offset = dataset.id.get_offset()
        if offset is not None and dataset.id.get_storage_size() == dataset.nbytes > 0:
            return MappedVariable(home, offset, Layout(dataset.shape, dataset.dtype), axis)
    return _ThroughH5py(file, name, dataset, filters, what, axis)


def check_size(what: str, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    if (size := math.prod(shape) * dtype.itemsize) > MOST_SAMPLE_BYTES:
        raise ValueError(
            f"one sample of {what} has the shape {tuple(shape)} and takes {size:,} bytes, past the limit of "
            f"{MOST_SAMPLE_BYTES:,}. Store smaller samples."
        )


def _is_laid_out_as_numpy(dataset: Any) -> bool:
    """False where HDF5 converts on reading: unusual floats, padded integers and text, pointers to a heap."""
    dtype = dataset.dtype
    if dtype.hasobject or dtype.subdtype:
        return False
    return bool(h5py().h5t.py_create(dtype, logical=True) == dataset.id.get_type())


def _has_true_chunk_list(dataset: Any) -> bool:
    # Where the one unlimited axis is not the first, HDF5 can list chunks at the wrong coordinates.
    unlimited = [axis for axis, most in enumerate(dataset.maxshape) if most is None]
    return hasattr(dataset.id, "chunk_iter") and (len(unlimited) != 1 or unlimited == [0])


class _ThroughH5py(Variable):
    def __init__(
        self, file: File, name: str, dataset: Any, filters: Sequence[Filter], what: str, axis: int
    ) -> None:
        self.shape = self._shape = to_front(dataset.shape, axis) + dataset.dtype.shape
        self.dtype, self._axis = dataset.dtype.base, axis
        row_bytes = max(1, self.row_size * self.dtype.itemsize)
        self.chunk_rows = dataset.chunks[axis] if dataset.chunks else max(1, RUN_BYTES // row_bytes)
        self.whole_chunks = bool(filters)
        self._chunk = to_front(dataset.chunks or (0,) * dataset.ndim, axis)[1:]
        self._file, self._what = file, what
        self._dataset = Held(partial(_with_filters, file, name, filters, what))
        _load_filters(filters, what)
        self._elsewhere = Elsewhere(file, dataset, what, axis)

    def take(self, indices: Indices) -> Array:
        self._file.check_unchanged()
        if not len(indices) or not self.row_size:
            return np.empty((len(indices), *self._shape[1:]), self.dtype)
        self.check_row_fits(self._what, MOST_SAMPLE_BYTES)
        return self.take_box(indices, ())

    def chunk_shape(self) -> tuple[int, ...]:
        return self._chunk + self.row_shape[len(self._chunk) :]

    def take_box(self, indices: Indices, box: Box) -> Array:
        rows, places = np.unique(indices, return_inverse=True)
        with self._file, self._elsewhere.unchanged(rows), self._file.blamed(self._what):
            run = partial(self._run, self._dataset.get(), box)
            if self.whole_chunks:  # One call for each chunk, however small HDF5's cache is.
                groups = np.split(rows, np.flatnonzero(np.diff(rows // (self.chunk_rows or 1))) + 1)
                parts = [run(group[0], group[-1] + 1)[group - group[0]] for group in groups]
            else:
                parts = [run(row, row + count) for row, count in runs(rows)]
        return np.ascontiguousarray(np.concatenate(parts, dtype=self.dtype)[places])

    def _run(self, dataset: Any, box: Box, start: int, stop: int) -> Array:
        count = len(self._chunk)  # Further axes are those of the dataset's type.
        rows: Array = dataset[stored_order(slice(start, stop), box[:count], self._axis)]
        return np.asarray(np.moveaxis(rows[last(box[count:])], self._axis, 0))


def _with_filters(file: File, name: str, filters: Sequence[Filter], what: str) -> Any:
    _load_filters(filters, what)  # This may be another process than the one that made the reader.
    return file.open(name)


def _load_filters(filters: Sequence[Filter], what: str) -> None:
    available = h5py().h5z.filter_avail
    for code, _ in filters:
        if not available(code):
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module("hdf5plugin")  # Importing it registers its filters.
        if not available(code):
            raise ValueError(
                f"{what} is compressed with HDF5 filter {code}, which is not installed. "
                "For Blosc, Zstandard, LZ4 and other common ones, run: pip install hdf5plugin"
            )
