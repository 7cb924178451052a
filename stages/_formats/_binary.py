"""Arrays stored as raw bytes after a header: mapped where they lie, or loaded from a stream."""

import math
import mmap
from dataclasses import dataclass
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...store._internal import usable_memory
from .._data._columns import Array, Indices
from ._files import FileVersion
from ._variable import Variable, gather

#: Where a format has no chunks, rows that take about this much count as one.
RUN_BYTES = 2**20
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
