"""Files held open between reads, but only so many."""

import os
import stat
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from ..._data._extras import require
from ..._data._machine import MachineFault, raise_machine_fault
from ..._data._reader import quoted
from .._versions import FileVersion

T = TypeVar("T")

#: A process often has only 256 or 1,024 descriptors, and mapped files take their share.
_MOST_HELD = 64
_held: deque["weakref.ref[Held[Any]]"] = deque()


def h5py() -> ModuleType:
    return require("h5py", extra="hdf5")


def is_about_locks(error: Exception) -> bool:
    """Only the words tell: mounts refuse a lock with many numbers, such as 5, 37 and 524."""
    return "unable to lock" in str(error) or "file locking" in str(error)


def check_named_file(node: Any, name: str) -> None:
    """HDF5 opens whatever a link or a dataset names, and would wait on a pipe with its lock held."""
    path, folder = Path(name), Path(node.file.filename).parent
    for place in (path, folder / path, folder / path.name, Path(path.name)):
        with suppress(OSError):
            if not (stat.S_ISREG(mode := place.stat().st_mode) or stat.S_ISDIR(mode)):
                raise ValueError(
                    f"{node.name!r} in {quoted(node.file.filename)} refers to {quoted(place)}, which is a "
                    "pipe or a device and may never give data. Write the file again without that."
                )


def check_stored_elsewhere(dataset: Any) -> None:
    for name, _, _ in dataset.external or ():
        check_named_file(dataset, name)
    for name in {source.file_name for source in dataset.virtual_sources()} if dataset.is_virtual else ():
        check_named_file(dataset, name)


class Held(Generic[T]):
    """A handle that is opened on demand and dropped when newer ones push it out.

    Nothing calls `close`: a handle closes with its last reference, so a thread that is reading keeps it.
    """

    def __init__(self, open_handle: Callable[[], T]) -> None:
        self._open = open_handle
        self._handle: T | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (self._open,)

    def get(self) -> T:
        if (handle := self._handle) is None:
            handle = self._handle = self._open()
            _held.append(weakref.ref(self))
            if len(_held) > _MOST_HELD and (oldest := _held.popleft()()) is not None:
                oldest._handle = None
        return handle


class Descriptor:
    """Reads that need no lock, since they share no position."""

    def __init__(self, file: "File") -> None:
        self._number = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._number)
        file.check_unchanged(self._number)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._number, size, offset)


class File(FileVersion):
    """An HDF5 file. It holds no handle, so it can be pickled."""

    def open(self, name: str = "/") -> Any:
        """The h5py object at `name`, which keeps the file open for as long as it lives."""
        with self:
            return self._root()[name]

    def held(self, name: str = "/") -> Held[Any]:
        return Held(partial(self.open, name))

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """The root group, for a look at what the file holds."""
        with self.blamed(self.source), self._root() as root:
            yield root

    def _root(self) -> Any:
        """HDF5's lock shows a writer. But a mount may have none, or the file be open here without one."""
        try:
            return h5py().File(self.path, "r")
        except OSError as error:
            if isinstance(error, BlockingIOError | PermissionError) or not is_about_locks(error):
                raise
        return h5py().File(self.path, "r", locking=False)

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """HDF5's errors do not name the file, and h5py gives damaged structures any of these types."""
        try:
            yield
        except BlockingIOError as error:
            raise MachineFault(
                f"{self.source} is locked by a program that is writing it. Wait until that has closed it."
            ) from error
        except (PermissionError, FileNotFoundError, MachineFault):
            raise
        except (OSError, KeyError, RuntimeError) as error:
            said = str(error)[:300]
            if is_about_locks(error):
                raise MachineFault(
                    f"{what}, or a file that it refers to, cannot be locked (HDF5 says {said!r}). "
                    "If no program is writing it, set HDF5_USE_FILE_LOCKING=FALSE."
                ) from error
            raise_machine_fault(error, what)
            raise OSError(
                f"{what} cannot be read, and may be cut off or damaged (HDF5 says {said!r}). "
                "Copy or write it again."
            ) from error
