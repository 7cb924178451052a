"""One source's records in a cache folder: files that each have one writer, who only appends.

A file is a row of blocks. A block is a head, a pickle of its runs' table and of the layouts that are new to
the file, and then the runs. A run holds samples with consecutive indices: their bounds and records.
Nothing is locked or flushed. Whatever a kill or a power cut leaves unfinished fails its checksum.
"""

import os
import pickle
import struct
import threading
from array import array
from contextlib import suppress
from itertools import pairwise
from typing import Any
from zlib import crc32

import numpy as np

from ...pipeline._internal import allocate
from ._cache_folder import CacheFolder
from ._records import Indices, Records

#: The pickle's size and checksum.
_HEAD = struct.Struct("=2Q")
#: To read one sample is to read its run, so only chunks that are read whole have long ones.
_RUN_BYTES, _RUN_BYTES_IN_CHUNKS = 2**15, 2**18
_LEAST_FILE_BYTES = 2**20


class Logs:
    """Any thread may call `find` and `add`."""

    def __init__(self, folder: CacheFolder, length: int, *, in_chunks: bool) -> None:
        self._folder, self._seed, self._lock = folder, crc32(folder.key.encode()), threading.Lock()
        self._run_bytes = _RUN_BYTES_IN_CHUNKS if in_chunks else _RUN_BYTES
        self.layouts: dict[int, Any] = {}
        #: Six numbers for each run: first index, samples, bytes, checksum, offset and file. Run 0 is none.
        self._runs = array("q", [0] * 6)
        self._run_of = np.zeros(length, np.uint32)
        self._files: list[str] = []
        #: Where each file's next block will be.
        self._ends: dict[str, int] = {}
        #: This writer's file, its room, the layouts in it, and the bytes in all its files.
        self._own, self._room, self._described, self._written = "", 0, set[int](), 0
        self._catch_up()

    def missing(self, indices: Indices) -> Indices:
        return indices[np.flatnonzero(self._run_of[indices] == 0)]

    def find(self, indices: Indices) -> Records:
        """The records of those indices that are here, and whole."""
        rows = np.flatnonzero(numbers := self._run_of[indices])
        numbers, places = np.unique(numbers[rows], return_inverse=True)
        runs = np.frombuffer(b"".join([self._runs[6 * n : 6 * n + 6] for n in numbers.tolist()]), np.int64)
        firsts, counts, sizes, checksums, offsets, files = runs.reshape(-1, 6).T
        data, bases = allocate((int(sizes.sum()),), np.dtype(np.uint8)), sizes.cumsum() - sizes
        whole, view = np.zeros(len(numbers), bool), data.data
        reads = np.column_stack([np.arange(len(numbers)), bases, sizes, checksums, offsets])
        for file in np.unique(files).tolist():
            with suppress(OSError), self._folder.opened(self._files[file], os.O_RDONLY) as descriptor:
                for at, begin, size, checksum, offset in reads[files == file].tolist():
                    target = view[begin : begin + size]
                    whole[at] = os.preadv(descriptor, [target], offset) == size and crc32(target) == checksum
        rows, places = rows[whole[places]], places[whole[places]]
        found = Records(rows, data, rows, rows)
        if not len(rows):
            return found
        bounds, base = found.items(8).view(np.int64), bases[places]
        own = base + 8 * (indices[rows] - firsts[places])
        starts = base + 8 * (counts[places] + 1) + bounds[own] - bounds[base]
        return found._replace(starts=starts, lengths=bounds[own + 8] - bounds[own])

    def add(self, indices: Indices, records: Records, layouts: dict[int, Any]) -> None:
        """Keep these records, which lie one after another, if there is room."""
        bounds = np.append(records.starts, records.starts[-1] + records.lengths[-1])
        breaks = (np.diff(indices) != 1) | (np.diff(records.starts // self._run_bytes) != 0)
        rows, pieces, data, edges = [], [], records.data.data, bounds.data
        for start, end in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(indices)]):
            head, body = edges[start : end + 1].tobytes(), data[edges[start] : edges[end]]
            rows.append((indices[start], end - start, len(head) + len(body), crc32(body, crc32(head))))
            pieces += [head, body]
        table = np.array(rows, np.int64)
        with self._lock:
            try:
                self._append(table, pieces, layouts)
            except OSError as error:
                self._room = 0
                if not isinstance(error, FileNotFoundError):  # Else another job has needed the room.
                    self._folder.failed(self._own, error)

    def _append(self, table: Indices, pieces: list[Any], layouts: dict[int, Any]) -> None:
        size = _HEAD.size + len(pickle.dumps((table.tobytes(), layouts))) + int(table[:, 2].sum())
        if size > self._room and not self._begin_file(size):
            return
        new = {number: layouts[number] for number in layouts.keys() - self._described}
        listing, offset = pickle.dumps((table.tobytes(), new)), self._ends[self._own]
        with (
            self._folder.opened(self._own, os.O_WRONLY) as descriptor,
            open(descriptor, "wb", closefd=False) as file,
        ):
            # The head comes last, so that another job never takes in runs that are not there yet.
            file.seek(offset + _HEAD.size)
            file.writelines([listing, *pieces])
            file.seek(offset)
            file.write(_HEAD.pack(len(listing), crc32(listing, self._seed)))
        self._described.update(new)
        self._note(self._own, table, offset + _HEAD.size + len(listing))
        self._room -= self._ends[self._own] - offset
        self._written += size

    def _begin_file(self, least: int) -> bool:
        """Files grow, so that they are few, and what the last one leaves unused is a small part."""
        if self._room:
            with suppress(OSError), self._folder.opened(self._own, os.O_WRONLY) as descriptor:
                os.ftruncate(descriptor, self._ends[self._own])
        self._own, self._room = self._folder.reserve(least, max(_LEAST_FILE_BYTES, self._written // 8))
        self._described.clear()
        if self._own:
            self._ends[self._own] = 0
            self._catch_up()
        return bool(self._own)

    def _catch_up(self) -> None:
        """Take in what others have written. A later copy of a sample replaces one that may be damaged."""
        for name, size in self._folder.own_files():
            if self._ends.setdefault(name, 0) < size:
                with suppress(OSError), self._folder.opened(name, os.O_RDONLY) as descriptor:
                    while self._read_block(name, size, descriptor):
                        pass

    def _read_block(self, name: str, size: int, descriptor: int) -> bool:
        start = self._ends[name] + _HEAD.size
        head = os.pread(descriptor, _HEAD.size, self._ends[name])
        length, checksum = _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))
        listing = os.pread(descriptor, length, start) if start + length <= size else b""
        if not listing or crc32(listing, self._seed) != checksum:
            return False
        table, layouts = pickle.loads(listing)
        self.layouts.update(layouts)
        self._note(name, np.frombuffer(table, np.int64).reshape(-1, 4), start + length)
        return True

    def _note(self, name: str, table: Indices, offset: int) -> None:
        """Index a block's runs, which begin at `offset`."""
        if self._files[-1:] != [name]:
            self._files.append(name)
        firsts, counts, sizes, _ = table.T
        numbers = np.arange(len(table)) + len(self._runs) // 6
        places = (offset + sizes.cumsum() - sizes, np.full(len(table), len(self._files) - 1))
        self._runs.frombytes(np.column_stack([table, *places]).tobytes())
        indices = np.arange(counts.sum()) + np.repeat(firsts - counts.cumsum() + counts, counts)
        self._run_of[indices] = np.repeat(numbers, counts)
        self._ends[name] = offset + int(sizes.sum())
