"""Noticing that a source has changed since it was opened.

A write moves a file's time before its bytes, so a check after a read vouches for all that the read gave.
"""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from .._data._machine import SourceChanged
from .._data._reader import quoted

_ABSENT = (FileNotFoundError, NotADirectoryError)


@dataclass(frozen=True)
class FileVersion:
    """A file as it was at one moment. As a key, it keeps a replaced file from getting the old one's data.

    Read inside `with version:`. If the file has changed, that error replaces the result or any other error.
    """

    path: Path
    size: int
    modified: int
    inode: int
    #: Its name in messages.
    source: str = field(compare=False)

    @classmethod
    def of(cls, path: Path, source: str | None = None) -> Self:
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ino, source or quoted(path))

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """Check the file that is open as `descriptor`, or else the one that is now at the path."""
        try:
            status = self.path.stat() if descriptor is None else os.fstat(descriptor)
        except _ABSENT:
            raise SourceChanged.of(self.source, "was removed") from None
        # Not the inode: a reader may be unpickled on a host that has the file on another mount.
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise SourceChanged.of(self.source)

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            self.check_unchanged()


class Opening:
    """The moment of opening, for files that are too many to look at then: images, and a store's chunks."""

    def __init__(self) -> None:
        self._time = time.time_ns()

    def check(self, path: str, status: os.stat_result, within: str = "") -> None:
        """Raise if the file was written since, or moved into place. `within` names what it is a part of."""
        # chmod and a new link move only ctime. A rename moves the folder's mtime too.
        if status.st_ctime_ns > self._time and (status.st_mtime_ns > self._time or self._is_in_flux(path)):
            raise SourceChanged.of(_named(path, within))

    def finds(self, path: str, within: str = "") -> bool:
        """Like `check`. False if the file is not there, and has not been since the opening."""
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path would take three times as long)
        except _ABSENT:
            if self._is_in_flux(path):
                how = "is missing from a folder that changed"
                raise SourceChanged.of(_named(path, within), how) from None
            return False
        self.check(path, status, within)
        return True

    def _is_in_flux(self, path: str) -> bool:
        """Whether the nearest folder above has gained or lost a name."""
        for folder in Path(path).parents:
            try:
                status = folder.stat()
            except _ABSENT:
                continue
            return min(status.st_mtime_ns, status.st_ctime_ns) > self._time
        return False


def _named(path: str, within: str) -> str:
    return f"{quoted(path)}, a part of {within}," if within else quoted(path)
