"""What formats need of a file: its first bytes, whether it has changed, and the raw arrays in it."""

import math
import mmap
import os
import re
from dataclasses import dataclass, field
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

# `np.unique` would import it during a read, and a child that was forked just then would hang on it.
import numpy.ma

from ...store._internal import usable_memory
from .._data._columns import Array, Indices
from .._data._reader import quoted
from .._data._variable import Variable, gather

_HEAD_BYTES = 1024
#: Where a format has no chunks, rows that take about this much count as one.
RUN_BYTES = 2**20
#: A map holds a file descriptor, and a process often has only 256 or 1,024.
_MOST_MAPS = 128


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


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `part2` before `part10`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


@dataclass(frozen=True)
class Layout:
    """What a header says about the bytes after it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Any, offset: int = 0) -> Array:
        return np.ndarray(self.shape, self.dtype, buffer, offset, order=self.order)

    def mismatch(self, source: str, found: str) -> ValueError:
        return ValueError(
            f"{source} is cut off or damaged: its header describes {self.nbytes:,} bytes of data "
            f"({self.dtype.name} of shape {self.shape}), but {found}. Copy or write it again."
        )


class MappedVariable(Variable):
    """An array at `offset` in a file. It holds the path, not the map, so it pickles without its data."""

    def __init__(self, path: Path, offset: int, layout: Layout) -> None:
        self.shape, self.dtype = layout.shape, layout.dtype
        self.chunk_rows = max(1, RUN_BYTES // max(1, self.row_size * self.dtype.itemsize))
        self._file, self._offset, self._layout = FileVersion.of(path), offset, layout

    def take(self, indices: Indices) -> Array:
        mapped = _map(self._file)
        # Touching a page past the file's end would kill the process with SIGBUS.
        if (size := mapped.size()) != self._file.size:
            raise OSError(
                f"{self._file.source} changed from {self._file.size:,} to {size:,} bytes after it was "
                "opened, so its rows cannot be trusted. Open it again once it is complete."
            )
        return gather(self._layout.view(mapped, self._offset), indices)


@lru_cache(_MOST_MAPS)
def _map(version: FileVersion) -> mmap.mmap:
    with version.path.open("rb") as file:
        # Another file of the same size would be read under the old one's header.
        version.check_unchanged(file.fileno())
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def load(source: str, stream: BufferedIOBase, layout: Layout) -> Array:
    """The rest of `stream`, which must be exactly the array."""
    memory = usable_memory()
    if layout.nbytes > memory:
        raise ValueError(
            f"{source} unpacks to {layout.nbytes:,} bytes, more than this machine's {memory:,} bytes of "
            "memory. Store it uncompressed, or as Zarr: those are read in place."
        )
    data = np.empty(layout.nbytes, np.uint8)
    filled = 0
    # In pieces, because a decompressor's `readinto` makes a second copy of all that it is asked for.
    while count := stream.readinto(data[filled : filled + RUN_BYTES].data):
        filled += count
    if filled < layout.nbytes:
        raise layout.mismatch(source, f"it holds {filled:,}")
    if stream.read(1):  # Reaching the end also has the checksum verified.
        raise layout.mismatch(source, "it holds more")
    return layout.view(data)
