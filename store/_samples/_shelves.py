"""Where a rank's records lie: packed into memory and then a disk, with 16 bytes of index each.

The files have no name, so nothing outlives the job.
"""

import mmap
import os
import shutil
import sys
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import trio
from numpy.typing import NDArray

from .._ranks._collectives import Collectives
from .._ranks._group import Group
from .._ranks._host import usable_memory
from ._records import Bytes, Indices, Records, copy_soon

_SHARED_MEMORY = Path("/dev/shm") if Path("/dev/shm").is_dir() else Path(tempfile.gettempdir())
#: MAP_NORESERVE, which Python names only from 3.13. Without it, Linux joins neighbouring stores into one
#: reservation, and refuses to fork once that exceeds the host's memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
#: An address is a tier's number above this many bits of offset.
_OFFSET_BITS = 60


class Budget:
    """Bytes that the caches of one store share."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.holders: weakref.WeakSet[_Memory] = weakref.WeakSet()
        #: Chunks kept for a while, of all those caches: the longest unused first.
        self.recent: OrderedDict[Hashable, Any] = OrderedDict()
        self.recent_bytes = 0

    @property
    def room(self) -> int:
        return self.limit - self.recent_bytes - sum(tier.used for tier in list(self.holders))


class _File:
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

    def read(self, wanted: Records) -> Records:
        records = Records.blank(wanted.rows, wanted.lengths)
        for offset, record in zip(wanted.starts.tolist(), records.each(), strict=True):
            while len(record):
                if not (count := os.preadv(self.descriptor, [record.data], offset)):
                    raise OSError(f"the store's file in {self.folder} has lost data")
                offset, record = offset + count, record[count:]
        return records


class _Memory:
    """This rank appends to the `size` bytes of `data` from `start`. The rest may be other ranks'."""

    def __init__(
        self, data: Bytes, write: Callable[[int, Bytes], None], start: int, size: int, budget: Budget
    ) -> None:
        self._data, self._write, self._size, self._budget = data, write, size, budget
        self.start, self.used = start, 0
        budget.holders.add(self)

    @classmethod
    def private(cls, budget: Budget) -> "_Memory":
        size = min(budget.limit, usable_memory())
        # Address space only: a page takes memory when it is first written.
        pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        with suppress(AttributeError, OSError):  # where there are huge pages, they speed up random reads
            pages.madvise(mmap.MADV_HUGEPAGE)
        data = np.frombuffer(pages, np.uint8)

        def write(offset: int, new: Bytes) -> None:
            data[offset : offset + len(new)] = new

        return cls(data, write, 0, size, budget)

    @classmethod
    def shared(cls, budget: Budget, host: Collectives) -> "_Memory":
        file = _File(_SHARED_MEMORY, host)
        # MPI needs some of the same space.
        size = min(host.meet("sizing shared memory", min(budget.room, file.free * 9 // 10 // host.size)))
        os.ftruncate(file.descriptor, max(size * host.size, 1))
        data = np.frombuffer(mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
        return cls(data, file.write, host.rank * size, size, budget)

    @property
    def room(self) -> int:
        return max(0, min(self._size - self.used, self._budget.room))

    async def write(self, offset: int, data: Bytes) -> None:
        await copy_soon(len(data), self._write, offset, data)

    async def read(self, wanted: Records) -> Records:
        """`wanted`, whose starts are offsets here, with its data."""
        return wanted._replace(data=self._data)


class _Disk:
    """Takes this rank's share of the space that was free when it was made."""

    def __init__(self, folder: Path, host: Collectives, sharers: int) -> None:
        self._file = _File(folder, host)
        self._size = self._file.free * 9 // 10 // sharers
        self.start, self.used = host.rank * self._size, 0

    @property
    def room(self) -> int:
        return self._size - self.used

    async def write(self, offset: int, data: Bytes) -> None:
        await trio.to_thread.run_sync(self._file.write, offset, data)

    async def read(self, wanted: Records) -> Records:
        return await trio.to_thread.run_sync(self._file.read, wanted)


def _shared_index(slots: int, host: Collectives) -> Indices:
    file, nbytes = _File(_SHARED_MEMORY, host), 16 * slots
    if host.rank == 0:
        # Written out now, since touching a page for which there is no room would be a SIGBUS.
        zeros = np.zeros(min(nbytes, 2**24), np.uint8)
        for offset in range(0, nbytes, len(zeros)):
            file.write(offset, zeros)
    host.meet("making the store's index", None)
    assert os.fstat(file.descriptor).st_size >= nbytes
    return np.frombuffer(mmap.mmap(file.descriptor, nbytes), np.int64).reshape(2, slots)


class Shelves:
    """Records by slot. They fill the first tier, then the next, and are never moved or changed.

    With `per_host`, the host's ranks make theirs together, and each sees the records of all.
    """

    def __init__(self, slots: int, budget: Budget, spill: Path | None, group: Group, per_host: bool) -> None:
        self.budget, self.per_host = budget, per_host
        host = group.host if per_host else group.alone.host
        memory = _Memory.shared(budget, host) if per_host else _Memory.private(budget)
        self._tiers: list[_Memory | _Disk | None] = [memory]
        if spill is not None:
            self._tiers.append(_Disk(spill, host, group.ranks.local_size))
        index = _shared_index(slots, host) if per_host else np.zeros((2, slots), np.int64)
        self._addresses, self._lengths = index
        #: Whether a record has had to be turned away.
        self.full = False

    @property
    def used(self) -> list[int]:
        """The bytes in each tier."""
        return [0 if tier is None else tier.used for tier in self._tiers]

    def hold(self, slots: Indices) -> NDArray[np.bool_]:
        held: NDArray[np.bool_] = self._lengths[slots] > 0
        return held

    async def keep(self, slots: Indices, records: Records) -> None:
        """Keep as many as fit of `records`, which lie one after another in the order of `slots`."""
        for number, tier in enumerate(self._tiers):
            if tier is None or not len(slots):
                continue
            ends = records.lengths.cumsum()
            if count := int(ends.searchsorted(tier.room, side="right")):
                first, lengths = records.starts[0], records.lengths[:count]
                offset, nbytes = tier.start + tier.used, int(ends[count - 1])
                tier.used += nbytes
                await tier.write(offset, records.data[first : first + nbytes])
                if self._tiers[number] is tier:
                    address = (number << _OFFSET_BITS) + offset
                    self._addresses[slots[:count]] = address + ends[:count] - lengths
                    self._lengths[slots[:count]] = lengths
                slots, records = slots[count:], records.pick(slice(count, None))
        self.full |= len(slots) > 0

    async def get(self, slots: Indices) -> list[Records]:
        """Those of the slots' records that are held."""
        addresses, lengths = self._addresses[slots], self._lengths[slots]
        numbers, offsets = np.divmod(addresses, 1 << _OFFSET_BITS)
        found = []
        for number, tier in enumerate(list(self._tiers)):
            rows = np.flatnonzero((numbers == number) & (lengths > 0))
            if tier is not None and len(rows):
                wanted = Records(rows, np.empty(0, np.uint8), offsets[rows], lengths[rows])
                found.append(await tier.read(wanted))
        return found

    def give_up_memory(self) -> None:
        """Forget the first tier's records."""
        self._release_memory()
        self._lengths[self._addresses >> _OFFSET_BITS == 0] = 0

    def close(self) -> None:
        """Free the tiers now, whatever still refers to the shelves."""
        self.full = True
        self._release_memory()
        self._tiers[:] = [None] * len(self._tiers)

    def _release_memory(self) -> None:
        memory, self._tiers[0] = self._tiers[0], None
        if isinstance(memory, _Memory):
            self.budget.holders.discard(memory)
