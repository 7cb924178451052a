"""The memory and the disk that records lie in. Their files have no name, so nothing outlives the job."""

import mmap
import os
import shutil
import sys
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import trio

from .._ranks._collectives import Collectives
from ._records import Bytes, Records, copy_soon

SHARED_MEMORY = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())


class Budget:
    """Bytes that the caches of one store share."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.holders: weakref.WeakSet[Tier] = weakref.WeakSet()
        #: Chunks kept for a while, of all those caches: the longest unused first.
        self.recent: OrderedDict[Hashable, Any] = OrderedDict()
        self.recent_bytes = 0

    @property
    def room(self) -> int:
        return self.limit - self.recent_bytes - sum(tier.used for tier in list(self.holders))


class File:
    """A nameless file in `folder`, of which every rank of `host` has the same one open."""

    def __init__(self, folder: Path, host: Collectives) -> None:
        self.folder = folder
        name, failure = None, None
        if host.rank == 0:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                self.descriptor, name = tempfile.mkstemp(prefix="headrace-", dir=folder)
            except OSError as error:
                failure = OSError(
                    error.errno,
                    f"the store could not make its file in {folder} ({error.strerror}). Make that a folder "
                    "that can be written, or give the DataStore another spill folder",
                )
        try:
            found = (name, shutil.disk_usage(folder).free if name else 0, failure)
            path, self.free, failure = host.meet("opening the store's file", found)[0]
            if failure is not None:
                raise failure
            assert path is not None
            if name is None:
                self.descriptor = os.open(path, os.O_RDWR)
            weakref.finalize(self, os.close, self.descriptor).atexit = False
            host.meet("having opened the store's file", None)
        finally:
            if name is not None:
                Path(name).unlink()

    def write(self, offset: int, data: Bytes) -> None:
        """Unlike a write to a mapping, this meets a full disk with an error and not with SIGBUS."""
        try:
            while len(data):
                written = os.pwrite(self.descriptor, data.data, offset)
                offset, data = offset + written, data[written:]
        except OSError as error:
            raise OSError(
                error.errno,
                f"the store could not write to {self.folder} ({error.strerror}). Free some space there, or "
                "give the DataStore less memory or another spill folder",
            ) from None


class Tier(ABC):
    """This rank appends to the `size` bytes from `start`. The rest may be other ranks' on the host."""

    def __init__(self, start: int, size: int, budget: Budget | None) -> None:
        self._start, self._size, self._budget = start, size, budget
        self.used = 0
        if budget is not None:
            budget.holders.add(self)

    @property
    def room(self) -> int:
        return max(0, min(self._size - self.used, self._size if self._budget is None else self._budget.room))

    def release(self) -> None:
        if self._budget is not None:
            self._budget.holders.discard(self)

    async def append(self, data: Bytes) -> int:
        offset = self._start + self.used
        self.used += len(data)
        await self._write(offset, data)
        return offset

    @abstractmethod
    async def _write(self, offset: int, data: Bytes) -> None: ...

    @abstractmethod
    async def read(self, wanted: Records) -> Records:
        """`wanted`, whose starts are offsets in this tier, with its data."""


#: MAP_NORESERVE, which Python names only from 3.13. Without it, Linux joins neighbouring stores into one
#: reservation, and refuses to fork once that exceeds the host's memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class PrivateMemory(Tier):
    def __init__(self, size: int, budget: Budget) -> None:
        super().__init__(0, size, budget)
        # Address space only: a page takes memory when it is first written.
        pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        with suppress(AttributeError, OSError):  # where there are huge pages, they speed up random reads
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._data = np.frombuffer(pages, np.uint8)

    async def _write(self, offset: int, data: Bytes) -> None:
        await copy_soon(len(data), np.copyto, self._data[offset : offset + len(data)], data)

    async def read(self, wanted: Records) -> Records:
        return wanted._replace(data=self._data)


class SharedMemory(Tier):
    def __init__(self, budget: Budget, host: Collectives) -> None:
        self._file = File(SHARED_MEMORY, host)
        # MPI needs some of the same space.
        size = min(
            host.meet("sizing shared memory", min(budget.room, self._file.free * 9 // 10 // host.size))
        )
        super().__init__(host.rank * size, size, budget)
        os.ftruncate(self._file.descriptor, max(size * host.size, 1))
        self._data = np.frombuffer(mmap.mmap(self._file.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)

    async def _write(self, offset: int, data: Bytes) -> None:
        await copy_soon(len(data), self._file.write, offset, data)

    async def read(self, wanted: Records) -> Records:
        return wanted._replace(data=self._data)


class Disk(Tier):
    """Takes this rank's share of the space that was free when it was made."""

    def __init__(self, folder: Path, host: Collectives, sharers: int) -> None:
        self._file = File(folder, host)
        size = self._file.free * 9 // 10 // sharers
        super().__init__(host.rank * size, size, None)

    async def _write(self, offset: int, data: Bytes) -> None:
        await trio.to_thread.run_sync(self._file.write, offset, data)

    async def read(self, wanted: Records) -> Records:
        return await trio.to_thread.run_sync(self._read, wanted)

    def _read(self, wanted: Records) -> Records:
        records = Records.blank(wanted.rows, wanted.lengths)
        for offset, record in zip(wanted.starts.tolist(), records.each(), strict=True):
            while len(record):
                if not (count := os.preadv(self._file.descriptor, [record.data], offset)):
                    raise OSError(f"the store's file in {self._file.folder} has lost data")
                offset, record = offset + count, record[count:]
        return records
