"""The places that records are appended to: memory, and a disk."""

import logging
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import trio

from .._mounts import local_scratch
from .._ranks._collectives import Collectives
from .._ranks._host import usable_memory
from ._files import File
from ._records import Bytes, Landing, Records, copy_soon

_log = logging.getLogger("headrace.store")

Spill: TypeAlias = Path | Literal["auto", False]

SHARED_MEMORY = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())
#: MAP_NORESERVE, which Python names only from 3.13. Without it, Linux joins neighbouring stores into one
#: reservation, and refuses to fork once that exceeds the host's memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def untouched(nbytes: int, *, huge: bool = True) -> Bytes:
    """Zeros that are address space only: a page takes memory when it is first written."""
    pages = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    with suppress(AttributeError, OSError):  # where there are huge pages, they speed up random reads
        pages.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8, nbytes)


class Budget:
    """Bytes of memory that the caches of one store share."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.holders: weakref.WeakSet[Memory] = weakref.WeakSet()
        #: Caches that gather the rows of coming steps, for which all but an eighth is set aside.
        self.gatherers: weakref.WeakSet[object] = weakref.WeakSet()

    @property
    def unshelved(self) -> int:
        return self.limit - sum(tier.used for tier in list(self.holders))

    @property
    def room(self) -> int:
        return self.unshelved - (self.limit - self.limit // 8 if self.gatherers else 0)


class Memory:
    """This rank appends to the `size` bytes of `data` from `start`. The rest may be other ranks'."""

    def __init__(
        self, data: Bytes, write: Callable[[int, Bytes], None], start: int, size: int, budget: Budget
    ) -> None:
        self.data, self._write, self._size, self._budget = data, write, size, budget
        self.start, self.used = start, 0
        budget.holders.add(self)

    @classmethod
    def private(cls, budget: Budget) -> "Memory":
        data = untouched(min(budget.limit, usable_memory()))

        def write(offset: int, new: Bytes) -> None:
            data[offset : offset + len(new)] = new

        return cls(data, write, 0, len(data), budget)

    @classmethod
    def shared(cls, budget: Budget, host: Collectives) -> "Memory":
        file = File(SHARED_MEMORY, host)
        # MPI needs some of the same space.
        share = shutil.disk_usage(SHARED_MEMORY).free * 9 // 10 // host.size
        size = max(0, min(host.meet("sizing shared memory", min(budget.room, share))))
        os.ftruncate(file.descriptor, max(size * host.size, 1))
        data = np.frombuffer(mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        return cls(data, file.write, host.rank * size, size, budget)

    @property
    def room(self) -> int:
        return max(0, min(self._size - self.used, self._budget.room))

    async def append(self, data: Bytes) -> int | None:
        """Where `data` now begins."""
        offset = self.start + self.used
        self.used += len(data)
        await copy_soon(len(data), self._write, offset, data)
        return offset

    async def read(self, wanted: Records) -> Records:
        """`wanted`, whose starts are offsets here, with its data."""
        return wanted._replace(data=self.data)


class Disk:
    """This rank's share of a folder's free space. A write that fails closes it, and is no error."""

    def __init__(self, folder: Path, named: bool, sharers: int, host: Collectives | None) -> None:
        #: Whether the user has chosen the folder.
        self.named = named
        self.folder, self.used, share = folder, 0, 0.9 if named else 0.5
        free = shutil.disk_usage(folder).free + self._taken
        free = free if host is None else min(host.meet("sizing the spill", free))
        #: What it leaves free, whichever readers, ranks and jobs take the rest.
        self._floor = free - int(free * share)
        self._size = int(free * share) // sharers
        self._start = 0 if host is None else host.rank * self._size

    @classmethod
    def of(cls, spill: Spill, sharers: int, host: Collectives | None) -> "Disk | None":
        """With `host`, its ranks call this together, and each can read what all have written."""
        folder = local_scratch() if spill == "auto" else spill
        folder = folder if host is None else host.meet("choosing a spill folder", folder)[0]
        if not folder:
            return None
        # A folder that the user has named is tried at once.
        file = None if spill == "auto" and host is None else File(folder, host)
        disk = cls(folder, spill != "auto", sharers, host)
        if file is not None:
            disk._file = file
        return disk

    @cached_property
    def _file(self) -> File:
        return File(self.folder)

    @property
    def _taken(self) -> int:
        """By all of this process's stores."""
        return sum(disk.used for disk in list(_disks_in_use) if disk.folder == self.folder)

    @property
    def room(self) -> int:
        try:
            return max(0, min(self._size - self._taken, shutil.disk_usage(self.folder).free - self._floor))
        except OSError:
            return 0

    async def append(self, *parts: Bytes) -> int | None:
        """Where the parts now begin, or None if they could not be written."""
        offset, nbytes = self._start + self.used, sum(map(len, parts))
        self.used += nbytes
        _disks_in_use.add(self)
        try:
            await trio.to_thread.run_sync(_write_all, self._file, offset, parts)
        except OSError as error:
            if self._size:
                reason = os.strerror(error.errno or 0)
                _log.warning(
                    "The store can put no more in %s (%s), so reading slows down.", self.folder, reason
                )
            self._size = 0
            return None
        return offset

    async def read(self, wanted: Records, landing: Landing | None = None) -> Records:
        return await trio.to_thread.run_sync(self._file.read, wanted, landing)


_disks_in_use: weakref.WeakSet[Disk] = weakref.WeakSet()


def _write_all(file: File, offset: int, parts: tuple[Bytes, ...]) -> None:
    for part in parts:
        file.write(offset, part)
        offset += len(part)
