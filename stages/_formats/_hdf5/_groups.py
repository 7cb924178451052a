"""One group per sample."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._data._columns import Array, Column, Indices, native
from ..._data._named import Fields, NamedReader
from ..._data._reader import listed
from ..._data._variable import ArrayVariable, Variable
from .._versions import Opening
from ._catalog import Entry, catalog, find
from ._elsewhere import files_behind
from ._files import File, Held, check_stored_elsewhere, h5py
from ._rows import check_size, stored_rows
from ._values import check_matlab, conventions_of, is_plain, meant

#: From this size on, a dataset's own bytes cost more than finding out how to read them outside the lock.
_DIRECT_BYTES = 2**18


class GroupReader(NamedReader):
    """The groups `names` of `parent`. The first one says what the fields are."""

    def __init__(self, file: File, parent: Any, names: Sequence[str], fields: Fields | None) -> None:
        self._groups = groups = _Groups(file, parent.name, names)
        first = parent[names[0]]
        entries, data = catalog(first, file.source)
        # A label is often an attribute of its sample's group.
        known: dict[str, Entry | str] = {name: name for name in first.attrs} | entries
        variables = {name: partial(_OnePerGroup, groups, first, entry) for name, entry in known.items()}
        if fields is None and not data:
            raise ValueError(
                f"{groups.place(0)} holds no arrays, so there is nothing to read"
                + (f". Name its attributes {listed(known)} in fields=." if known else "")
            )
        fields = {name: name for name in data} if fields is None else fields
        super().__init__(f"the groups of {file.source}", variables, fields)

    def locate(self, index: int) -> str:
        return self._groups.place(index)


def holds(group: Any, name: str) -> bool:
    return find(group, name) is not None or name in group.attrs


class _Groups:
    def __init__(self, file: File, parent: str, names: Sequence[str]) -> None:
        self.file, self.names = file, np.array(names, np.dtypes.StringDType())
        self.parent: Held[Any] = file.held(parent)
        self.opening = Opening()
        self._prefix = f"{parent.strip('/')}/".lstrip("/")

    def path(self, index: int) -> str:
        return f"{self._prefix}{self.names[index]}"

    def place(self, index: int) -> str:
        return f"the group {self.path(index)!r} of {self.file.source}"


class _OnePerGroup(Variable):
    """The same dataset, or attribute, of each group."""

    def __init__(self, groups: _Groups, first: Any, entry: Entry | str) -> None:
        self._groups, self._entry = groups, entry
        self._name = entry if isinstance(entry, str) else "/".join((entry.path, *entry.members))
        value = self._value(first, 0)
        self._row_shape = value.shape
        self.shape, self.dtype = (len(groups.names), *value.shape), value.dtype

    def take(self, indices: Indices) -> Column:
        groups = self._groups
        groups.file.check_unchanged()
        result = np.empty((len(indices), *self._row_shape), self.dtype)
        with groups.file:
            for place, index in enumerate(indices.tolist()):
                with groups.file.blamed(groups.place(index)):
                    self._read(index, result[place, ...])
        return result

    def _read(self, index: int, row: Array) -> None:
        groups, is_own = self._groups, False
        try:
            if (home := self._read_plain(index, row)) is None:
                value = self._value(groups.parent.get()[groups.names[index]], index)
                self._check(value, index)
                row[...] = value
            is_own = home == os.fsencode(groups.file.path)
        finally:
            inside = "" if isinstance(self._entry, str) else self._entry.path
            for path in (
                () if is_own else files_behind(groups.parent.get(), f"{groups.names[index]}/{inside}", set())
            ):
                groups.opening.finds(str(path), groups.file.source)

    def _read_plain(self, index: int, row: Array) -> bytes | None:
        """The usual case, without h5py's high-level objects, which cost more than a small read.

        It gives the name of the file that held the row, or None if it is not that case.
        """
        if isinstance(self._entry, str) or self._entry.members:
            return None
        if row.nbytes >= _DIRECT_BYTES or row.dtype.kind not in "biufc":
            return None
        library, groups = h5py(), self._groups
        try:
            dataset = library.h5d.open(groups.parent.get().id, f"{groups.names[index]}/{self._name}".encode())
        except (KeyError, ValueError):
            return None
        if dataset.shape != row.shape or dataset.dtype != row.dtype or not is_plain(dataset):
            return None
        row[...] = 0  # HDF5 leaves alone what was never written and has no fill value.
        dataset.read(library.h5s.ALL, library.h5s.ALL, row)
        return bytes(library.h5f.get_name(dataset))

    def _check(self, value: Array, index: int) -> None:
        if value.shape != self._row_shape:
            ours, theirs = f"the shape {value.shape}", str(self._row_shape)
        elif (value.dtype.kind == "T") != (self.dtype.kind == "T") or not _fits(value, self.dtype):
            ours, theirs = f"the type {value.dtype}", str(self.dtype)
        else:
            return
        raise ValueError(
            f"{self._name!r} has {ours} in {self._groups.place(index)}, but {theirs} in the first sample, "
            f"{self._groups.path(0)!r}, so they cannot share a batch. Store every sample alike."
        )

    def _value(self, group: Any, index: int) -> Array:
        what = f"{self._name!r} in {self._groups.place(index)}"
        entry = self._entry
        if isinstance(entry, str):
            if entry in group.attrs:
                value = np.asarray(group.attrs[entry])
                if value.dtype.kind in "UO" and all(isinstance(text, str) for text in value.flat):
                    return value.astype(np.dtypes.StringDType())
                return _as_field(value, (), {}, what)
        elif find(group, self._name) == entry and (dataset := group[entry.path]).shape is not None:
            value = self._whole(dataset, f"{self._groups.path(index)}/{entry.path}", what)
            return _as_field(value, entry.members, conventions_of(dataset), what)
        raise ValueError(
            f"{self._groups.place(index)} has no {self._name!r}, as the first sample, "
            f"{self._groups.path(0)!r}, has. Add it, or remove the group."
        )

    def _whole(self, dataset: Any, path: str, what: str) -> Array:
        check_size(what, dataset.shape, dataset.dtype)
        check_matlab(dataset, what)
        check_stored_elsewhere(dataset)
        if (dataset.nbytes < _DIRECT_BYTES and not dataset.is_virtual) or not dataset.shape:
            return np.asarray(dataset[...], dataset.dtype.base)
        return np.asarray(stored_rows(self._groups.file, path, dataset).take(np.arange(len(dataset))))


def _as_field(value: Array, members: Sequence[str], conventions: Mapping[str, Any], what: str) -> Array:
    rows = meant(ArrayVariable(value[np.newaxis]), members, conventions, what).take(np.zeros(1, np.int64))
    row: Array = rows[0] if isinstance(rows, list) else rows[0, ...]
    return row if row.dtype.isnative else native(row)


def _fits(value: Array, dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` holds the value exactly, as when one writer stored 3 and another 3.0."""
    if value.dtype == dtype:
        return True
    if value.dtype.kind not in "biuf" or dtype.kind not in "biuf":
        return False
    with np.errstate(all="ignore"):
        return np.array_equal(value.astype(dtype), value, equal_nan=True)
