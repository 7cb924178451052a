"""Telling netCDF-4, and the fast way to its variables."""

from itertools import islice
from typing import Any

from ..._data._variable import Variable
from ._files import File, h5py
from ._rows import stored_rows
from ._values import meant

#: Where a variable is kept that has the name of a dimension, but is not its coordinate.
_RENAMED = "_nc4_non_coord_"
_MOST_LOOKED_AT = 64


def is_netcdf4(root: Any) -> bool:
    """Before version 4.4.1 the library left its mark only on the datasets."""
    if "_NCProperties" in root.attrs or "_nc3_strict" in root.attrs:
        return True
    library, links = h5py(), root.id.links
    return any(
        library.h5a.exists(root.id, mark, obj_name=name)
        for name in islice(root.id, _MOST_LOOKED_AT)
        if links.get_info(name).type == library.h5l.TYPE_HARD
        for mark in (b"_Netcdf4Dimid", b"_Netcdf4Coordinates")
    )


def shortcut(file: File, root: Any, path: str, shape: tuple[int, ...], axis: int) -> Variable | None:
    """`None` if it ends before its unlimited dimension does, since netCDF makes up the rest."""
    group, _, name = path.rpartition("/")
    dataset = root.get(f"{group}/{_RENAMED}{name}")
    dataset = root[path] if dataset is None else dataset
    if dataset.shape != shape:
        return None
    stored = stored_rows(file, dataset.name, dataset, axis)
    is_raw = stored.dtype.names or stored.dtype == "S1"
    return stored if is_raw else meant(stored, (), {}, f"{path[1:]!r} in {file.source}")
