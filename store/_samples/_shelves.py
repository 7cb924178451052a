"""Where a rank's records lie: packed into tiers, with 16 bytes of index each and no Python object."""

import mmap
import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .._ranks._collectives import Collectives
from ._records import Indices, Records
from ._tiers import SHARED_MEMORY, Budget, File, Tier

#: An address is a tier's number above this many bits of offset.
_OFFSET_BITS = 60


def private_index(slots: int) -> Indices:
    return np.zeros((2, slots), np.int64)


def shared_index(slots: int, host: Collectives) -> Indices:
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
    """Records by slot. They fill the first tier, then the next, and are never moved or changed."""

    def __init__(self, index: Indices, tiers: Sequence[Tier], budget: Budget) -> None:
        self.budget = budget
        self._addresses, self._lengths = index
        self._tiers: list[Tier | None] = list(tiers)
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
                offset = await tier.append(records.data[first : first + ends[count - 1]])
                if self._tiers[number] is tier:
                    self._addresses[slots[:count]] = (
                        (number << _OFFSET_BITS) + offset + ends[:count] - lengths
                    )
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
                found.append(
                    await tier.read(Records(rows, np.empty(0, np.uint8), offsets[rows], lengths[rows]))
                )
        return found

    def give_up_memory(self) -> None:
        """Forget the first tier's records."""
        self._release(0)
        self._lengths[self._addresses >> _OFFSET_BITS == 0] = 0

    def close(self) -> None:
        """Free the tiers now, whatever still refers to the shelves."""
        self.full = True
        for number in range(len(self._tiers)):
            self._release(number)

    def _release(self, number: int) -> None:
        tier, self._tiers[number] = self._tiers[number], None
        if tier is not None:
            tier.release()
