"""Datasets whose first axis counts samples: how each is read, and what its type becomes."""

import contextlib
import importlib
import math
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._columns import Array, Column, Indices
from .._binary import Layout, MappedVariable
from .._conventions import unpacked
from .._variable import ArrayVariable, Variable
from ._chunks import Chunked, runs
from ._files import File, Held, check_stored_elsewhere, h5py
from ._filters import Filter, can_undo

_MOST_SAMPLE_BYTES = 2**32
_RUN_BYTES = 2**20
_CONVENTIONS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_MATLAB_KINDS = {"MATLAB_empty": "an empty array", "MATLAB_object_decode": "an object"}
_TEXT = np.dtypes.StringDType()
#: Each thread's last rows of a compound dataset, so that its members share one read.
_last = threading.local()


def stored_rows(file: File, name: str, dataset: Any) -> Variable:
    """The dataset's values as h5py gives them, by the fastest way that is sure to give the same."""
    what = f"{name.lstrip('/')!r} in {file.source}"
    if not dataset.shape:
        return ArrayVariable(np.zeros(()))  # The reader refuses it, as it does any single value.
    check_size(what, dataset.shape[1:], dataset.dtype)
    check_stored_elsewhere(dataset)
    settings = dataset.id.get_create_plist()
    filters = [Filter(*settings.get_filter(place)[:3:2]) for place in range(settings.get_nfilters())]
    if _is_laid_out_as_numpy(dataset) and not settings.get_external_count():
        filename = Path(dataset.file.filename)
        home = file if filename == file.path else File(filename)
        if dataset.chunks and can_undo(filters) and _has_true_chunk_list(dataset):
            return Chunked(file, home, name, dataset, filters, what)
        offset = dataset.id.get_offset()
        if offset is not None and dataset.id.get_storage_size() == dataset.nbytes > 0:
            return MappedVariable(home.path, offset, Layout(dataset.shape, dataset.dtype))
    return _ThroughH5py(file, name, dataset, filters, what)


def check_size(what: str, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    if (size := math.prod(shape) * dtype.itemsize) > _MOST_SAMPLE_BYTES:
        raise ValueError(
            f"one sample of {what} has the shape {tuple(shape)} and takes {size:,} bytes, past the limit of "
            f"{_MOST_SAMPLE_BYTES:,}. Store smaller samples."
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
    def __init__(self, file: File, name: str, dataset: Any, filters: Sequence[Filter], what: str) -> None:
        self.shape = self._shape = dataset.shape + dataset.dtype.shape
        self.dtype = dataset.dtype.base
        row_bytes = max(1, self.row_size * self.dtype.itemsize)
        self.chunk_rows = dataset.chunks[0] if dataset.chunks else max(1, _RUN_BYTES // row_bytes)
        self.whole_chunks = bool(filters)
        self._file, self._what = file, what
        self._dataset = Held(partial(_with_filters, file, name, filters, what))
        _load_filters(filters, what)
        if dataset.is_virtual:
            _check_sources(dataset, what)

    def take(self, indices: Indices) -> Array:
        self._file.check_unchanged()
        if not len(indices) or not self.row_size:
            return np.empty((len(indices), *self._shape[1:]), self.dtype)
        rows, places = np.unique(indices, return_inverse=True)
        with self._file.blamed(self._what):
            dataset = self._dataset.get()
            if self.whole_chunks:  # One call for each chunk, however small HDF5's cache is.
                groups = np.split(rows, np.flatnonzero(np.diff(rows // (self.chunk_rows or 1))) + 1)
                parts = [dataset[group[0] : group[-1] + 1][group - group[0]] for group in groups]
            else:
                parts = [dataset[row : row + count] for row, count in runs(rows)]
        return np.concatenate(parts, dtype=self.dtype)[places]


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


def _check_sources(dataset: Any, what: str) -> None:
    """HDF5 gives fill values, and no error, for the parts of a virtual dataset whose files are missing."""
    if os.environ.get("HDF5_VDS_PREFIX"):
        return
    folder = Path(dataset.file.filename).parent
    for name in {source.file_name for source in dataset.virtual_sources()} - {"."}:
        path = Path(name)
        places = [path, folder / (path.name if path.is_absolute() else path)]
        if "%" not in name and not any(place.exists() for place in places):
            raise FileNotFoundError(
                f"{what} is a virtual dataset whose source {name!r} is missing, so its rows would read as "
                "fill values. Put that file beside it."
            )


def conventions_of(dataset: Any) -> dict[str, Any]:
    attributes = dataset.attrs
    return {name: attributes[name] for name in _CONVENTIONS if name in attributes} if len(attributes) else {}


def is_plain(identifier: Any) -> bool:
    """Whether a dataset, given by its low-level id, means just what it stores, and stores it itself."""
    library = h5py()
    settings = identifier.get_create_plist()
    if settings.get_layout() == library.h5d.VIRTUAL or settings.get_external_count():
        return False
    names = (*_CONVENTIONS, *_MATLAB_KINDS) if library.h5a.get_num_attrs(identifier) else ()
    return not any(library.h5a.exists(identifier, name.encode()) for name in names)


def check_matlab(dataset: Any, what: str) -> None:
    """MATLAB stores these as plain integers, which are not their values."""
    for attribute, kind in _MATLAB_KINDS.items():
        if attribute in dataset.attrs:
            raise TypeError(
                f"{what} is {kind} of MATLAB's, which holds no samples that can be read. "
                "Save it as a numeric array, or leave it out with open_data(..., fields=...)."
            )


def meant(stored: Variable, members: Sequence[str], conventions: Mapping[str, Any], what: str) -> Variable:
    """The values of a field: one member of compound rows, text decoded, and packed numbers unpacked."""
    variable = _Values(stored, members, what)
    try:
        return unpacked(variable, conventions)
    except ValueError as error:
        raise ValueError(f"in {what}, {error}") from None


class _Values(Variable):
    def __init__(self, stored: Variable, members: Sequence[str], what: str) -> None:
        self._stored, self._members, self._what = stored, members, what
        self.chunk_rows, self.whole_chunks = stored.chunk_rows, stored.whole_chunks
        self.shape, dtype = stored.shape, stored.dtype
        for member in members:
            self.shape, dtype = self.shape + dtype[member].shape, dtype[member].base
        element = h5py().check_vlen_dtype(dtype)
        self._ragged = isinstance(element, np.dtype) and element.kind in "biufc" and len(self.shape) == 1
        if h5py().check_string_dtype(dtype):
            self.dtype = _TEXT
        elif self._ragged and not element.isnative:
            raise TypeError(
                f"{what} holds variable-length numbers in another byte order than this machine's, which "
                "h5py returns with their bytes swapped. Store them in native order."
            )
        elif self._ragged:
            self.shape, self.dtype = (*self.shape, None), np.dtype(element.str)
        elif dtype.kind in "biufcmM":
            self.dtype = np.dtype(dtype.str)  # without h5py's notes on enums
        else:
            raise TypeError(
                f"{what} holds {_kind_of(dtype)}, which cannot be a field. Store numbers or text, "
                "or leave it out with open_data(..., fields=...)."
            )

    def take(self, indices: Indices) -> Column:
        if not self._members:
            return self._converted(np.asarray(self._stored.take(indices)))
        rows = _records(self._stored, indices)
        for member in self._members:
            rows = rows[member]
        return self._converted(rows.copy())

    def _converted(self, rows: Array) -> Column:
        if self._ragged:
            return [row.copy() for row in rows]
        if self.dtype != _TEXT:
            return rows.view(self.dtype)
        try:
            return np.array([text.decode() for text in rows.ravel().tolist()], _TEXT).reshape(rows.shape)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{self._what} holds {error.object[:40]!r}, which is not UTF-8 text. Store text as UTF-8, "
                "and other bytes as uint8."
            ) from None


def _records(stored: Variable, indices: Indices) -> Array:
    last = getattr(_last, "read", None)
    if last is None or last[0]() is not stored or not np.array_equal(last[1], indices):
        last = _last.read = (weakref.ref(stored), indices.copy(), stored.take(indices))
    return np.asarray(last[2])


def _kind_of(dtype: np.dtype[Any]) -> str:
    if h5py().check_ref_dtype(dtype):
        return "references to other objects (as MATLAB's cell and struct arrays do)"
    if h5py().check_vlen_dtype(dtype):
        return "variable-length data other than one list of numbers per sample"
    return f"opaque values of type {dtype}"
