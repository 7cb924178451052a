"""Raw arrays that are read in place.

Touching a map kills the process with SIGBUS if the file has shrunk or its disk fails, and a `pread` for each
small row is slow. So the kernel is asked to copy the rows out of the map: it returns an error instead.
"""

import ctypes
import math
import mmap
import os
from functools import lru_cache, reduce

import numpy as np

from ...pipeline._internal import allocate
from .._data._axes import stored_order, to_front
from .._data._columns import Array, Indices
from .._data._machine import SourceChanged
from .._data._variable import Box, Variable
from ._files import RUN_BYTES, Layout
from ._versions import FileVersion

#: A map holds a file descriptor, and a process often has only 256 or 1,024.
_MOST_MAPS = 128
#: The kernel's limit for one call.
_MOST_PIECES = 1024
#: How many pieces of rows that lie scattered are listed at a time.
_MOST_LISTED = 2**16
#: From this size on, a `pread` for each piece is as fast.
_LARGE_BYTES = 2**18

#: Only Linux has it, and a sandbox may refuse it.
_copy = getattr(ctypes.CDLL(None), "process_vm_writev", None)
if _copy is not None:
    _copy.restype = ctypes.c_ssize_t
    _copy.argtypes = [ctypes.c_int, *[ctypes.c_void_p, ctypes.c_ulong] * 2, ctypes.c_ulong]
_Place = ctypes.c_size_t * 2


class MappedVariable(Variable):
    """An array at `offset` in a file. It holds the path, not the map, so it pickles without its data."""

    def __init__(self, file: FileVersion, offset: int, layout: Layout, axis: int = 0) -> None:
        self.shape, self.dtype, self._axis = to_front(layout.shape, axis), layout.dtype, axis
        self._row_bytes = self.row_size * self.dtype.itemsize
        self.chunk_rows = max(1, RUN_BYTES // max(1, self._row_bytes))
        self._file, self._offset, self._layout = file, offset, layout

    def take(self, indices: Indices) -> Array:
        stored, axis, order = self._layout.shape, self._axis, self._layout.order
        before, after = stored[:axis], stored[axis + 1 :]
        if not len(indices) or not self._row_bytes:
            return np.empty((len(indices), *before, *after), self.dtype)
        data = allocate((len(indices) * self._row_bytes,), np.dtype(np.uint8))
        # A row has a piece in each of these blocks.
        blocks = math.prod(before if order == "C" else after)
        with self._file:
            if blocks == 1:
                fill(self._file, data, *_pieces(indices, self._offset, self._row_bytes))
            else:
                self._fill_by_block(data.reshape(blocks, -1), indices)
        rows = np.ndarray((*before, len(indices), *after), self.dtype, data, order=order)
        return np.ascontiguousarray(np.moveaxis(rows, axis, 0) if axis else rows)

    def take_box(self, indices: Indices, box: Box) -> Array:
        places = [np.r_[edge] for edge in stored_order(indices, box, self._axis)]
        shape, size, order = tuple(map(len, places)), self.dtype.itemsize, self._layout.order
        *slow, (fastest, _) = list(zip(places, self._strides(), strict=True))[:: 1 if order == "C" else -1]
        lines = reduce(np.add.outer, [along * stride for along, stride in slow]).ravel()
        starts, sizes = _pieces(fastest, self._offset, size)
        data = allocate((math.prod(shape) * size,), np.dtype(np.uint8))
        with self._file:
            fill(self._file, data, np.add.outer(lines, starts).ravel(), np.tile(sizes, len(lines)))
        return np.moveaxis(np.ndarray(shape, self.dtype, data, order=order), self._axis, 0)

    def chunk_shape(self) -> tuple[int, ...]:
        return (0,) * len(self.row_shape)

    def _strides(self) -> list[int]:
        shape, in_c = self._layout.shape, self._layout.order == "C"
        return [
            self.dtype.itemsize * math.prod(shape[n + 1 :] if in_c else shape[:n]) for n in range(len(shape))
        ]

    def _fill_by_block(self, blocks: Array, indices: Indices) -> None:
        size = self._row_bytes // len(blocks)
        starts, sizes = _pieces(indices, self._offset, size)
        firsts = np.arange(len(blocks)) * self._layout.shape[self._axis] * size
        step = max(1, _MOST_LISTED // len(starts))
        for at in range(0, len(blocks), step):
            places = firsts[at : at + step, np.newaxis] + starts
            fill(self._file, blocks[at : at + step].ravel(), places.ravel(), np.tile(sizes, len(places)))


def fill(file: FileVersion, data: Array, starts: Indices, sizes: Indices, *, ahead: bool = True) -> None:
    """Put those pieces of the file into the bytes `data`, end to end. Call it inside `with file:`.

    Without `ahead`, storage is asked for no more than the pages that hold small pieces.
    """
    if _copy is not None and len(data) < len(starts) * _LARGE_BYTES:
        _held, address = _map(file, ahead)
        if copied(data, starts + address, sizes):
            return
    rest = data.data
    with file.path.open("rb", buffering=0) as opened:
        for start, end in zip(starts.tolist(), (starts + sizes).tolist(), strict=True):
            while start < end:
                if not (count := os.preadv(opened.fileno(), [rest[: end - start]], start)):
                    raise SourceChanged.of(file.source)
                start, rest = start + count, rest[count:]


def _pieces(indices: Indices, offset: int, size: int) -> tuple[Indices, Indices]:
    """Where each run of consecutive rows starts, and its bytes."""
    is_edge = np.ones(len(indices) + 1, bool)
    np.not_equal(indices[1:] - 1, indices[:-1], out=is_edge[1:-1])
    (edges,) = is_edge.nonzero()
    return indices[edges[:-1]].astype(np.int64, copy=False) * size + offset, (edges[1:] - edges[:-1]) * size


def copied(data: Array, addresses: Indices, sizes: Indices) -> bool:
    """Whether the kernel put those pieces of memory into the bytes `data`, end to end."""
    if _copy is None:
        return False
    pieces = np.empty((len(addresses), 2), np.intp)
    pieces[:, 0], pieces[:, 1] = addresses, sizes
    listed, target, process, done = pieces.ctypes.data, data.ctypes.data, os.getpid(), 0
    for at in range(0, len(pieces), _MOST_PIECES):
        count, room = min(_MOST_PIECES, len(pieces) - at), _Place(target + done, len(data) - done)
        if (moved := _copy(process, listed + at * pieces.strides[0], count, room, 1, 0)) < 0:
            return False
        done += moved
    return done == len(data)


@lru_cache(_MOST_MAPS)
def _map(version: FileVersion, ahead: bool) -> tuple[mmap.mmap, int]:
    """The map and its address. Nothing else may touch it."""
    with version.path.open("rb") as file:
        version.check_unchanged(file.fileno())
        mapped = mmap.mmap(file.fileno(), version.size, access=mmap.ACCESS_READ)
    if not ahead:
        mapped.madvise(mmap.MADV_RANDOM)
    return mapped, np.frombuffer(mapped, np.uint8).ctypes.data
