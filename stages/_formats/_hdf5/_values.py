"""What a dataset's stored values mean: compound members, text, ragged rows, and packed numbers."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._data._columns import Array, Column, Indices
from ..._data._variable import Pointwise, Variable
from .._labelled import PACKING, decoded
from ._files import h5py

_MATLAB_KINDS = {"MATLAB_empty": "an empty array", "MATLAB_object_decode": "an object"}
_TEXT = np.dtypes.StringDType()
#: Each thread's last rows of a compound dataset, so that its members share one read.
_last = threading.local()


def conventions_of(dataset: Any) -> dict[str, Any]:
    attributes = dataset.attrs
    return {name: attributes[name] for name in PACKING if name in attributes} if len(attributes) else {}


def is_plain(identifier: Any) -> bool:
    """Whether a dataset, given by its low-level id, means just what it stores, and stores it itself."""
    library = h5py()
    settings = identifier.get_create_plist()
    if settings.get_layout() == library.h5d.VIRTUAL or settings.get_external_count():
        return False
    names = (*PACKING, *_MATLAB_KINDS) if library.h5a.get_num_attrs(identifier) else ()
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
    return decoded(_Values(stored, members, what), conventions, what)


class _Values(Pointwise):
    def __init__(self, stored: Variable, members: Sequence[str], what: str) -> None:
        super().__init__(stored)
        self._members, self._what = members, what
        dtype = stored.dtype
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
