"""Where a rank's records lie: packed into memory and then a disk, and how each is found again."""

import mmap
import os
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .._ranks._collectives import Collectives
from .._ranks._group import Group
from ._files import File
from ._ownership import Ownership
from ._records import Indices, Landing, Records
from ._tiers import SHARED_MEMORY, Budget, Disk, Memory, Spill, untouched

#: Added to the address of what lies on the disk.
_ON_DISK = 1 << 60
#: In place of a chunk's record length, where its records follow a table of their offsets.
_UNEVEN = -1
#: In the index of more samples than this, huge pages would be mostly unused.
_HUGE_UP_TO = 2**24
_NOTHING = np.empty(0, np.uint8)


def _shared_index(slots: int, host: Collectives) -> Indices:
    file, nbytes = File(SHARED_MEMORY, host), 16 * slots
    if host.rank == 0:
        # Written out now, since touching a page for which there is no room would be a SIGBUS.
        zeros = np.zeros(min(nbytes, 2**24), np.uint8)
        for offset in range(0, nbytes, len(zeros)):
            file.write(offset, zeros)
    host.meet("making the store's index", None)
    assert os.fstat(file.descriptor).st_size >= nbytes
    return np.frombuffer(mmap.mmap(file.descriptor, nbytes), np.int64).reshape(2, slots)


class Shelves:
    """Records by their sample's index. Finding one takes 16 bytes, and so does a whole chunk on the disk.

    With `per_host`, the host's ranks make theirs together, and each sees the records of all.
    """

    def __init__(
        self, ownership: Ownership, budget: Budget, spill: Spill, group: Group, per_host: bool
    ) -> None:
        self.budget, self.per_host, self._ownership = budget, per_host, ownership
        self._memory: Memory | None = (
            Memory.shared(budget, group.host) if per_host else Memory.private(budget)
        )
        self.disk = Disk.of(spill, group.ranks.local_size, group.host if per_host else None)
        if per_host:
            index = _shared_index(ownership.length, group.host)
        else:
            slots = ownership.samples
            index = untouched(16 * slots, huge=slots <= _HUGE_UP_TO).view(np.int64).reshape(2, slots)
        self._addresses, self._lengths = index
        self._slot_of = np.asarray if per_host else ownership.slot_of
        self._has_singles = per_host
        #: Each own chunk's offset on the disk and the length of its records, once there is such a chunk.
        self._chunks: Indices | None = None
        #: Where on the disk the memory's records have gone.
        self._moved_to: int | None = None
        #: Whether the memory takes no more records; has had to turn one away; and whether the disk has too.
        self.vacated = self.overflowed = self.full = False

    @property
    def used(self) -> tuple[int, int]:
        """The bytes in memory and on the disk."""
        return self._memory.used if self._memory else 0, self.disk.used if self.disk else 0

    def hold(self, indices: Indices) -> NDArray[np.bool_]:
        """Whether each has been kept. `get` may lack some of those after `vacate`."""
        held = (
            self._lengths[self._slot_of(indices)] > 0 if self._has_singles else np.zeros(len(indices), bool)
        )
        if self._chunks is not None:
            held |= self._chunks[1, self._ownership.unit_of(indices) // self._ownership.size] != 0
        return held

    async def keep(self, indices: Indices, records: Records, chunks: Indices | None = None) -> None:
        """Keep as many as fit of `records`, which lie one after another. They may be whole `chunks`."""
        memory = None if self.vacated else self._memory
        if chunks is not None and not self.per_host and (memory is None or memory.room < records.nbytes):
            self.overflowed = True
            if await self._keep_chunks(chunks, records):
                return
        for tier in (memory, self.disk):
            self.overflowed |= tier is self.disk
            ends = records.lengths.cumsum()
            if tier is None or not (count := int(ends.searchsorted(tier.room, side="right"))):
                continue
            offset = await tier.append(records.data[records.starts[0] :][: ends[count - 1]])
            if offset is not None and not (tier is memory and self.vacated):
                slots, lengths = self._slot_of(indices[:count]), records.lengths[:count]
                self._addresses[slots] = _ON_DISK * (tier is not memory) + offset + ends[:count] - lengths
                self._lengths[slots], self._has_singles = lengths, True
                if count == len(indices):
                    return
                indices, records = indices[count:], records.pick(slice(count, None))
        self.full = True

    async def _keep_chunks(self, chunks: Indices, records: Records) -> bool:
        if (disk := self.disk) is None or disk.room < records.nbytes:
            return False
        if self._chunks is None:
            self._chunks = np.zeros((2, self._ownership.units), np.int64)
        bounds = pairwise([0, *self._ownership.sizes_of(chunks).cumsum().tolist()])
        parts, offsets, lengths, offset = [], [], [], 0
        for first, end in bounds:
            sizes = records.lengths[first:end]
            even = (sizes == sizes[0]).all()
            table = _NOTHING if even else np.append(8 * (len(sizes) + 1), sizes).cumsum().view(np.uint8)
            parts += [table, data := records.data[records.starts[first] :][: sizes.sum()]]
            offsets.append(offset)
            lengths.append(sizes[0] if even else _UNEVEN)
            offset += len(table) + len(data)
        if (start := await disk.append(*parts)) is None:
            return False
        self._chunks[:, chunks // self._ownership.size] = np.add(offsets, start), lengths
        return True

    async def get(self, indices: Indices, landing: Landing | None = None) -> list[Records]:
        """Those of their records that are held. What comes from the disk lies one after another."""
        found, memory, disk = [], self._memory, self.disk
        if self._has_singles:
            slots = self._slot_of(indices)
            addresses, lengths = self._addresses[slots], self._lengths[slots]
        else:
            addresses, lengths = np.zeros((2, len(indices)), np.int64)
        if memory is None:
            moved = addresses < _ON_DISK
            addresses[moved] += _ON_DISK + (self._moved_to or 0)
            lengths[moved] *= self._moved_to is not None
        elif len(rows := np.flatnonzero((addresses < _ON_DISK) & (lengths > 0))):
            found.append(await memory.read(Records(rows, _NOTHING, addresses[rows], lengths[rows])))
        if disk is None or not (self.overflowed or self.per_host):
            return found
        if self._chunks is not None and len(rows := np.flatnonzero(lengths == 0)):
            offsets, lengths[rows] = await self._in_chunks(indices[rows], self._chunks, disk)
            addresses[rows] = _ON_DISK + offsets
        if len(rows := np.flatnonzero((addresses >= _ON_DISK) & (lengths > 0))):
            wanted = Records(rows, _NOTHING, addresses[rows] - _ON_DISK, lengths[rows])
            found.append(await disk.read(wanted, landing))
        return found

    async def _in_chunks(self, indices: Indices, chunks: Indices, disk: Disk) -> tuple[Indices, Indices]:
        """Each record's offset on the disk, and its length, which is 0 if it is not there."""
        units = self._ownership.unit_of(indices)
        starts, lengths = chunks[:, units // self._ownership.size]
        places = indices - self._ownership.first_of(units)
        offsets = starts + places * lengths
        if len(rows := np.flatnonzero(lengths == _UNEVEN)):
            entries = Records(rows, _NOTHING, starts[rows] + 8 * places[rows], np.full(len(rows), 16))
            begins, ends = (await disk.read(entries)).data.view(np.int64).reshape(-1, 2).T
            offsets[rows], lengths[rows] = starts[rows] + begins, ends - begins
        return offsets, lengths

    async def vacate(self) -> None:
        """Free the memory for good. Its records go to the disk if that has room, and are otherwise lost."""
        memory, disk = self._memory, self.disk
        if self.vacated or memory is None:
            return
        self.vacated = self.overflowed = True
        if memory.used and disk is not None and disk.room >= memory.used:
            self._moved_to = await disk.append(memory.data[: memory.used])
        self._release_memory()
        self.full |= disk is None

    def close(self) -> None:
        """Free the memory and the disk now, whatever still refers to the shelves."""
        self.full = self.vacated = True
        self._release_memory()
        self.disk = None

    def _release_memory(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            self.budget.holders.discard(memory)
