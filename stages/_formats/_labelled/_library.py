"""netCDF4's C library, one thread at a time.

It has an HDF5 of its own and no lock. So it is called under the lock that xarray takes for it, which also
keeps out the user's own datasets, and no file stays open in it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import numpy as np

from ..._data._extras import require
from ..._data._machine import raise_machine_fault
from .._versions import FileVersion
from ._decoding import xarray

#: What the library says of any fault within HDF5.
_HDF5_ERROR = -101
_guards: dict[str, "_ForkGuard"] = {}


def netcdf4() -> ModuleType:
    return require("netCDF4", extra="netcdf")


class _ForkGuard:
    """A fork waits for the lock, so that no child starts in the middle of a call."""

    def __init__(self) -> None:
        backends = xarray().backends
        self.lock, self._files = backends.netCDF4_.NETCDF4_PYTHON_LOCK, backends.file_manager.FILE_CACHE
        self._inherited: list[dict[Any, Any]] = []

    def before(self) -> None:
        self.lock.acquire()
        self._inherited.append({key: self._files.get(key) for key in list(self._files) if "r" in key})

    def in_parent(self) -> None:
        self._inherited.pop()
        self.lock.release()

    def in_child(self) -> None:
        """It would share the positions of xarray's files with its parent, so xarray must open them anew."""
        for key in self._inherited[-1]:
            with suppress(KeyError):
                del self._files[key]
        self.lock.release()


def guard_forks() -> Any:
    """xarray's lock."""
    if not _guards and _guards.setdefault("", guard := _ForkGuard()) is guard:
        os.register_at_fork(
            before=guard.before, after_in_parent=guard.in_parent, after_in_child=guard.in_child
        )
    return _guards[""].lock


@contextmanager
def opened(file: FileVersion) -> Iterator[Any]:
    """The root group, which gives values as they are stored."""
    try:
        with file, guard_forks(), _dataset(file) as root:
            root.set_auto_maskandscale(False)
            root.set_auto_chartostring(False)
            yield root
    except (OSError, RuntimeError, UnicodeError) as error:
        raise_machine_fault(error, file.source)
        said = str(getattr(error, "strerror", None) or error)[:300]
        raise OSError(
            f"{file.source} cannot be read, and may be cut off or damaged (netCDF says {said!r}). Copy or "
            "write it again."
        ) from None


def _dataset(file: FileVersion) -> Any:
    try:
        return netcdf4().Dataset(file.path)
    except OSError as error:
        if error.errno != _HDF5_ERROR:
            raise
    # The mount may have no file locks, and the library does without them only for a file in memory.
    return netcdf4().Dataset(file.path.name, memory=np.memmap(file.path, mode="r"))
