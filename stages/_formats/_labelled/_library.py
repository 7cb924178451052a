"""netCDF4's C library, one thread at a time.

It has an HDF5 of its own and no lock. So it is called under the lock that xarray takes for it, which also
keeps out the user's own datasets, and no file stays open in it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from ..._data._extras import require
from ..._data._machine import raise_machine_fault
from .._versions import FileVersion
from ._decoding import xarray

#: A parent's files, which the child must neither use nor close.
_inherited: list[Any] = []


def netcdf4() -> ModuleType:
    return require("netCDF4", extra="netcdf")


@cache
def guard_forks() -> Any:
    """xarray's lock. From now on a fork waits for it, so that no child starts in the middle of a call."""
    backends = xarray().backends
    lock, files = backends.netCDF4_.NETCDF4_PYTHON_LOCK, backends.file_manager.FILE_CACHE

    def in_child() -> None:
        lock.release()
        # It would share their positions with its parent. xarray opens a file again when it needs it.
        _inherited.extend(files.pop(key) for key in list(files) if "r" in key)

    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=in_child)
    return lock


@contextmanager
def opened(file: FileVersion) -> Iterator[Any]:
    """The root group, which gives values as they are stored."""
    library = netcdf4()
    try:
        with file, guard_forks(), library.Dataset(file.path) as root:
            root.set_auto_maskandscale(False)
            root.set_auto_chartostring(False)
            yield root
    except (OSError, RuntimeError, UnicodeError) as error:
        # The library's own numbers are negative, and would pass for the system's.
        said = str(getattr(error, "strerror", None) or error)[:300]
        if (getattr(error, "errno", None) or 0) >= 0:
            raise_machine_fault(error, file.source)
        raise OSError(
            f"{file.source} cannot be read, and may be cut off or damaged (netCDF says {said!r}). Copy or "
            "write it again. On a mount that has no file locks, set HDF5_USE_FILE_LOCKING=FALSE."
        ) from None
