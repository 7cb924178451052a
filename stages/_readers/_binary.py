"""Arrays stored as raw bytes after a header: mapped where they lie, or loaded from a stream."""

import math
import mmap
import os
from dataclasses import dataclass
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .._columns import Array, Indices
from ._variable import Variable, gather

_RUN_BYTES = 2**20
#: A map holds a file descriptor, and a process often has only 256 or 1,024.
_MOST_MAPS = 128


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


def quoted(path: str | Path) -> str:
    """A path for a message, with control characters escaped."""
    return repr(str(path))


class MappedVariable(Variable):
    """An array at `offset` in a file. It holds the path, not the map, so it pickles without its data."""

    def __init__(self, path: Path, offset: int, layout: Layout) -> None:
        self.shape, self.dtype = layout.shape, layout.dtype
        self.chunk_rows = max(1, _RUN_BYTES // max(1, self.row_size * self.dtype.itemsize))
        self._path, self._offset, self._layout = path.absolute(), offset, layout
        status = path.stat()
        self._size = status.st_size
        self._version = (status.st_ino, status.st_mtime_ns, status.st_size)

    def take(self, indices: Indices) -> Array:
        mapped = _map(self._path, self._version)
        # Touching a page past the file's end would kill the process with SIGBUS.
        if (size := mapped.size()) != self._size:
            raise OSError(
                f"{quoted(self._path)} changed from {self._size:,} to {size:,} bytes after it was opened, "
                "so its rows cannot be trusted. Open it again once it is complete."
            )
        return gather(self._layout.view(mapped, self._offset), indices)


@lru_cache(_MOST_MAPS)
def _map(path: Path, version: tuple[int, ...]) -> mmap.mmap:
    """`version` keeps a file that was replaced and opened again from getting the old map."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def load(source: str, stream: BufferedIOBase, layout: Layout) -> Array:
    """The rest of `stream`, which must be exactly the array."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if layout.nbytes > memory:
        raise ValueError(
            f"{source} unpacks to {layout.nbytes:,} bytes, more than this machine's {memory:,} bytes of "
            "memory. Store it uncompressed, or as Zarr: those are read in place."
        )
    data = np.empty(layout.nbytes, np.uint8)
    filled = 0
    # In pieces, because a decompressor's `readinto` makes a second copy of all that it is asked for.
    while count := stream.readinto(data[filled : filled + _RUN_BYTES].data):
        filled += count
    if filled < layout.nbytes:
        raise layout.mismatch(source, f"it holds {filled:,}")
    if stream.read(1):  # Reaching the end also has the checksum verified.
        raise layout.mismatch(source, "it holds more")
    return layout.view(data)
