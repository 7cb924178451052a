"""What all formats need of a file: its first bytes, and whether it is still the file that was opened."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ._messages import quoted

_HEAD_BYTES = 1024


def head_of(path: Path) -> bytes:
    """The bytes by which formats are told."""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


@dataclass(frozen=True)
class FileVersion:
    """A file as it was at one moment. As a key, it keeps a replaced file from getting the old one's data."""

    path: Path
    size: int
    modified: int
    inode: int
    #: Its name in messages.
    source: str = field(compare=False)

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ino, quoted(path))

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """Check the file that is open as `descriptor`, or else the one that is now at the path."""
        status = self.path.stat() if descriptor is None else os.fstat(descriptor)
        # Not the inode: a reader may be unpickled on a host that has the file on another mount.
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise OSError(
                f"{self.source} changed after it was opened, so its samples cannot be trusted. "
                "Open it again once it is complete."
            )
