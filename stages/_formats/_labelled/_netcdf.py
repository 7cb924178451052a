"""netCDF files. netCDF4 says what they hold, and reads what the fast ways cannot."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._data._axes import Dimension, stored_order, to_front
from ..._data._columns import Array, Indices
from ..._data._named import Fields, wanted_names
from ..._data._reader import Reader
from ..._data._variable import ArrayVariable, Box, Derived, Variable
from .._files import RUN_BYTES
from .._versions import FileVersion
from ._arrays import Labelled, columns_of, data_arrays, described_by, with_units
from ._classic import Classic
from ._library import opened
from ._masks import default_fill, masked_as_netcdf4
from ._reader import labelled_reader

#: Given a variable's path, its shape and the samples' axis: its stored rows, if there is a fast way to them.
Shortcut: TypeAlias = Callable[[str, tuple[int, ...], int], Variable | None]


class _Header(NamedTuple):
    path: str
    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attributes: Mapping[str, Any]
    default_fill: Any
    chunk: tuple[int, ...]


def is_netcdf3(path: Path, head: bytes) -> bool:
    return bool(re.match(rb"CDF[\x01\x02\x05]", head))


def open_netcdf3(
    path: Path,
    fields: Fields | None,
    *,
    dimension: Dimension = None,
    coordinates: bool = True,
    masked: bool | None = None,
) -> Reader:
    file = FileVersion.of(path)
    return netcdf_reader(file, "/", fields, dimension, coordinates, masked, Classic(file).rows)


def netcdf_reader(
    file: FileVersion,
    group: str,
    fields: Fields | None,
    dimension: Dimension,
    coordinates: bool,
    masked: bool | None,
    shortcut: Shortcut,
) -> Reader:
    with opened(file) as root:
        groups = list(_groups(root))
        headers = [_header(variable) for each in groups for variable in each.variables.values()]
        attributes = {each.path.rstrip("/") + "/": vars(each) for each in groups}
        named = {name for x in headers for name in described_by(x.path[1:], x.attributes, ("coordinates",))}
        singles = {  # One word is a row of characters in netCDF-3.
            x.path: partial(np.asarray, root[x.path][...])
            for x in headers
            if x.path[1:] in named and len(x.shape) <= (x.dtype == "S1")
        }
    paths = {header.path.rpartition("/")[2] for header in headers}
    by_path = {header.path[1:]: header.attributes for header in headers}
    headers = [x._replace(attributes=with_units(x.path[1:], x.dimensions, by_path.get)) for x in headers]

    def variable(header: _Header, is_text: bool, axis: int) -> Variable:
        if not header.shape:
            return ArrayVariable(np.zeros(()))  # The reader refuses it, as it does any single value.
        stored = shortcut(header.path, header.shape, axis) or _Rows(file, header, axis)
        if stored.dtype.kind == "S":
            return _Words(stored, header.attributes.get("_Encoding", "utf-8")) if is_text else stored
        what = f"{header.path[1:]!r} in {file.source}"
        return masked_as_netcdf4(stored, header.attributes, header.default_fill, what, masked, coordinates)

    prefix = f"/{group.strip('/')}/".replace("//", "/")
    arrays: dict[str, Labelled] = {}
    above: dict[str, Labelled] = {}
    for header in headers:
        is_text = header.dtype == "S1" and len(header.shape) > 1 and header.dimensions[-1] not in paths
        names = header.dimensions[:-1] if is_text else header.dimensions
        array = Labelled(
            names, header.attributes, partial(variable, header, is_text), single=singles.get(header.path)
        )
        folder, _, name = header.path.rpartition("/")
        if header.path.startswith(prefix):
            arrays |= columns_of(header.path.removeprefix(prefix), array, header.dtype)
        elif prefix.startswith(f"{folder}/"):  # A group may use the coordinates of those above it.
            above[name] = array
    inside = {path.removeprefix(prefix): each for path, each in attributes.items() if path.startswith(prefix)}
    data, find = data_arrays(arrays, inside), (above | arrays).get
    for name in wanted_names(fields) if fields is not None else ():
        if name.strip("/") in arrays:
            arrays[name] = arrays[name.strip("/")]
    return labelled_reader(
        file.source,
        arrays,
        data,
        fields,
        attributes["/"],
        dimension=dimension,
        coordinates=coordinates,
        find=find,
    )


def _groups(group: Any) -> Iterator[Any]:
    yield group
    for child in group.groups.values():
        yield from _groups(child)


def _header(variable: Any) -> _Header:
    path, dtype = f"{variable.group().path.rstrip('/')}/{variable.name}", np.dtype(variable.dtype)
    chunk = tuple(sides) if isinstance(sides := variable.chunking(), list) else (0,) * variable.ndim
    return _Header(
        path, variable.dimensions, variable.shape, dtype, vars(variable), default_fill(variable), chunk
    )


class _Rows(Variable):
    """Read by the library. The file is open only during a read, so this pickles, and works after a fork."""

    def __init__(self, file: FileVersion, header: _Header, axis: int) -> None:
        self.shape = to_front(header.shape, axis)
        self.dtype = np.dtypes.StringDType() if header.dtype.kind == "U" else header.dtype
        self.chunk_rows = max(1, RUN_BYTES // max(1, self.row_size * self.dtype.itemsize))
        self._file, self._path, self._axis = file, header.path, axis
        self._chunk = to_front(header.chunk, axis)[1:]

    def take(self, indices: Indices) -> Array:
        if not len(indices) or not self.row_size:
            return np.empty((len(indices), *self.row_shape), self.dtype)
        return self.take_box(indices, ())

    def chunk_shape(self) -> tuple[int, ...]:
        return self._chunk

    def take_box(self, indices: Indices, box: Box) -> Array:
        rows, places = np.unique(indices, return_inverse=True)
        # A call costs as much as some 64 KiB, so rows that are nearer than that are read in one.
        near = 1 + 2**16 // (self.row_size * self.dtype.itemsize)
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > near) + 1)
        parts = []
        with opened(self._file) as root:
            for run in runs:
                stored = root[self._path][stored_order(slice(run[0], run[-1] + 1), box, self._axis)]
                parts.append(np.moveaxis(stored, self._axis, 0)[run - run[0]])
        return np.ascontiguousarray(np.concatenate(parts)[places], self.dtype)


class _Words(Derived):
    """Characters, joined along their last axis."""

    def __init__(self, stored: Variable, encoding: str) -> None:
        super().__init__(stored)
        self.shape, self.dtype, self._encoding = stored.shape[:-1], np.dtypes.StringDType(), encoding

    def take(self, indices: Indices) -> Array:
        letters = np.ascontiguousarray(self._stored.take(indices))
        words = letters.view(f"S{letters.shape[-1]}")[..., 0]
        return np.strings.decode(words, self._encoding).astype(self.dtype)
