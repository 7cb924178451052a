"""Telling the format, and whether samples are rows or groups."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._data._axes import Dimension, axis_of
from ..._data._named import Fields, NamedReader, wanted_names
from ..._data._reader import Reader, listed, quoted
from ..._data._variable import Variable
from .._files import natural
from .._labelled import netcdf_reader
from ._catalog import Entry, catalog, find, subgroups
from ._files import File, h5py
from ._groups import GroupReader, holds
from ._netcdf import is_netcdf4, shortcut
from ._rows import stored_rows
from ._values import check_matlab, conventions_of, meant

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
#: More groups than any set of splits, such as train, validation and test.
_MANY_GROUPS = 10
_ROWS_MEASURED = 16


def is_hdf5(path: Path, head: bytes) -> bool:
    if head.startswith(_SIGNATURE):
        return True
    # An archive's first member can lie just where the data after a user block would.
    if len(head) <= 512 or head[257:262] == b"ustar" or head.startswith(b"PK\x03\x04"):
        return False
    with path.open("rb") as file:
        for power in range(9, path.stat().st_size.bit_length()):
            file.seek(2**power)
            if file.read(len(_SIGNATURE)) == _SIGNATURE:
                return True
    return False


def open_hdf5(
    path: Path,
    fields: Fields | None,
    *,
    group: str = "/",
    samples: str | None = None,
    dimension: Dimension = None,
    coordinates: bool = True,
    masked: bool | None = None,
) -> Reader:
    if samples not in (None, "rows", "groups"):
        raise ValueError(f"samples must be 'rows' or 'groups', not {samples!r}")
    if dimension is not None and samples == "groups":
        raise ValueError(f"dimension={dimension!r} chooses an axis, but samples='groups' has none. Give one.")
    file = File.of(path)
    with file.opened() as root:
        parent = root.get(group)
        if not isinstance(parent, h5py().Group):
            raise ValueError(
                f"{file.source} has no group {group!r}. Its top-level groups are: "
                f"{listed(subgroups(root)) or 'none'}."
            )
        rows = samples == "rows" or dimension is not None
        names = [] if rows else _sample_groups(parent, fields, sure=samples == "groups")
        if names:
            return GroupReader(file, parent, names, fields)
        if samples == "groups":
            raise ValueError(
                f"{group!r} in {file.source} holds no groups, so they cannot be its samples. "
                "Leave out samples=, or name their parent with group=."
            )
        if is_netcdf4(root):
            return netcdf_reader(
                file, parent.name, fields, dimension, coordinates, masked, partial(shortcut, file, root)
            )
        return _row_reader(file, parent, fields, dimension)


def top_groups(path: Path) -> list[str]:
    """In natural order."""
    with File.of(path).opened() as root:
        return sorted(subgroups(root), key=natural)


def open_groups(path: Path, names: Sequence[str], fields: Fields | None) -> Reader:
    """The given top-level groups, as one sample each."""
    file = File.of(path)
    with file.opened() as root:
        return GroupReader(file, root, names, fields)


def _sample_groups(parent: Any, fields: Fields | None, *, sure: bool) -> list[str]:
    """The groups that are samples, in natural order. None are, if the samples are rows."""
    wanted = [] if fields is None else wanted_names(fields)
    if not sure and wanted and all(find(parent, name) for name in wanted):
        return []
    names = sorted(subgroups(parent), key=natural)
    numbered = [name for name in names if re.search("[0-9]", name)]
    if not names:
        return []
    first = parent[(numbered or names)[0]]
    inside = wanted or catalog(first, quoted(parent.file.filename))[1]
    # A group such as `metadata` is no sample, but a numbered one that lacks an array is a faulty sample.
    plain = set(names) - set(numbered)
    names = [name for name in names if name not in plain or any(holds(parent[name], x) for x in inside)]
    if sure:
        return names or sorted(plain, key=natural)
    if not names or (len(names) < _MANY_GROUPS and len(names) > len(numbered)):
        return []
    if wanted:
        return names if any(holds(first, name) for name in wanted) else []
    beside = (parent.get(name) for name in set(parent) - plain - set(numbered))
    if any(getattr(node, "shape", None) for node in beside):
        return []
    return names if any(holds(parent[names[min(1, len(names) - 1)]], name) for name in inside) else []


def _row_reader(file: File, parent: Any, fields: Fields | None, dimension: Dimension) -> Reader:
    entries, fields = _entries(file, parent, fields)
    stored: dict[str, Variable] = {}

    def variable(name: str, entry: Entry) -> Variable:
        dataset, what = parent[entry.path], f"{name!r} in {file.source}"
        check_matlab(dataset, what)
        if entry.path not in stored:  # The members of a compound dataset share its rows.
            labels = [axis.label for axis in dataset.dims] if isinstance(dimension, str) else []
            axis = axis_of(what, dimension, len(dataset.shape or ()), labels)
            stored[entry.path] = stored_rows(file, f"{parent.name.rstrip('/')}/{entry.path}", dataset, axis)
        rows = stored[entry.path]
        return meant(rows, entry.members, conventions_of(dataset), what) if rows.shape else rows

    variables = {name: partial(variable, name, entry) for name, entry in entries.items()}
    try:
        reader = NamedReader(file.source, variables, fields)
    except ValueError as error:
        lengths = {rows.shape[0] for rows in stored.values() if rows.shape}
        if len(lengths) > 1 and (groups := subgroups(parent)):
            raise ValueError(
                f"{error} To read one group, pass group={groups[0]!r}; if each is a sample, pass "
                "samples='groups'."
            ) from None
        raise
    if len(reader) and any(None in field.shape for field in reader.fields.values()):
        reader.sample_bytes = _mean_bytes(reader)
    return reader


def _mean_bytes(reader: Reader) -> int:
    """An estimate for samples that differ in size, from a few that are evenly spread."""
    rows = np.arange(0, len(reader), -(-len(reader) // _ROWS_MEASURED))
    columns = reader.read_stored(rows).values()
    return max(1, sum(np.asarray(value).nbytes for column in columns for value in column) // len(rows))


def _entries(file: File, parent: Any, fields: Fields | None) -> tuple[dict[str, Entry], Fields]:
    """The arrays by name, and `fields` or else the default ones."""
    if fields is not None:
        found = {name: entry for name in wanted_names(fields) if (entry := find(parent, name))}
        if len(found) == len(wanted_names(fields)):
            return found, fields
    entries, data = catalog(parent, file.source)
    data = [name for name in data if parent[entries[name].path].shape] or data
    if len({entries[name].path for name in data}) == 1 and entries[data[0]].members:  # a lone table
        columns = {"/".join(entries[name].members): entries[name] for name in data}
        entries, data = entries | columns, list(columns)
    return entries, {name: name for name in data} if fields is None else fields
