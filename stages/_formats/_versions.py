"""Noticing that a source has changed since it was opened.

A write moves a file's time before its bytes, so a check after a read vouches for all that the read gave.
"""

import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn, Self

from .._data._machine import SourceChanged
from .._data._reader import quoted
from ._stamps import Survey, file_stamp

_ABSENT = (FileNotFoundError, NotADirectoryError)
#: File times move in steps of up to this many nanoseconds.
_TICK = 10**7


@dataclass(frozen=True)
class FileVersion:
    """A file as it was at one moment. As a key, it keeps a replaced file from getting the old one's data.

    Read inside `with version:`. If the file has changed, that error replaces the result or any other error.
    """

    path: Path
    size: int
    modified: int
    inode: int
    #: Its ctime, which shows a write even if the other time was set back.
    changed: int
    #: Its name in messages.
    source: str = field(compare=False)

    @classmethod
    def of(cls, path: Path, source: str | None = None) -> Self:
        status = path.stat()
        facts = status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns
        return cls(path.absolute(), *facts, source or quoted(path))

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """Check the file that is open as `descriptor`, or else the one that is now at the path."""
        try:
            status = self.path.stat() if descriptor is None else os.fstat(descriptor)
        except _ABSENT:
            raise SourceChanged.of(self.source, "was removed") from None
        # Not the inode: a reader may be unpickled on a host that has the file on another mount.
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise SourceChanged.of(self.source)

    def cache_facts(self) -> object:
        survey = Survey(str(self.path), lambda: [file_stamp(os.path.realpath(self.path))])
        return self.size, self.modified, self.changed, survey

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, Exception):
            self.check_unchanged()


class Opening:
    """The moment of opening, for files that are too many to look at then: images, and a store's chunks."""

    def __init__(self) -> None:
        self._time = time.time_ns()
        self._lead: int | None = None

    def cache_facts(self) -> NoReturn:
        """Reached only if its holder does not list the files."""
        raise TypeError("each of its samples may lie in another file")

    def check(self, path: str, status: os.stat_result, within: str = "") -> None:
        """Raise if the file was written since, or moved into place. `within` names what it is a part of."""
        # chmod and a new link move only ctime. A rename moves the folder's mtime too.
        if self._precedes(status.st_ctime_ns, path) and (
            self._precedes(status.st_mtime_ns, path) or self._is_in_flux(path)
        ):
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
            return self._precedes(min(status.st_mtime_ns, status.st_ctime_ns), path)
        return False

    def _precedes(self, stamp: int, path: str) -> bool:
        if stamp <= self._time:
            return False
        if self._lead is None:
            self._lead = _lead_of_storage(path)
        return stamp > self._time + self._lead


def _lead_of_storage(path: str) -> int:
    """How far the clock that stamps this file is ahead of the host's. Only a new file shows that clock.

    It is made as far above the data as may be, since it can move its folder's time.
    """
    folders = [x for x in Path(os.path.realpath(path)).parents if os.path.isdir(x)]  # noqa: PTH112
    for folder in reversed(folders):
        with suppress(OSError):
            if folder.stat().st_dev == folders[0].stat().st_dev:
                before = time.time_ns()
                with tempfile.TemporaryFile(dir=folder) as file:
                    stamp = os.fstat(file.fileno()).st_ctime_ns
                    return stamp - before + _TICK if stamp > time.time_ns() else 0
    return 0


def _named(path: str, within: str) -> str:
    return f"{quoted(path)}, a part of {within}," if within else quoted(path)
