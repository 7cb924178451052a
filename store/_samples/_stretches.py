"""The rows that ranks have announced for their coming steps, and which of those have memory."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import trio

from ...pipeline._internal import allocate
from ._ownership import Ownership, grouped, runs
from ._records import Bytes, Indices, Records
from ._tiers import Budget

#: A run announces as many rows as a rank's memory holds, in about this many stretches.
STRETCHES = 32
#: What a gathered row takes beside its record: its index, its place and its length.
ROW_OVERHEAD = 24
#: A row's place is its buffer's number above this many bits of offset.
_OFFSET_BITS = 48


class Key(NamedTuple):
    rank: int
    run: int
    #: It counts up within the run.
    stretch: int


@dataclass
class Progress:
    #: The latest stretch that a run has taken rows from.
    now: int | None = None


class Stretch:
    """This rank's own rows, of one reader, among those that a run needs for some consecutive steps."""

    def __init__(self, indices: Indices, ownership: Ownership, record_bytes: int) -> None:
        indices = np.sort(indices)
        self.indices = indices[np.diff(indices, prepend=-1) > 0]
        units = ownership.unit_of(self.indices)
        firsts = np.flatnonzero(np.diff(units, prepend=-1))
        #: The chunks that it touches, and where each one's rows begin and the last one's end.
        self.chunks, self.bounds = units[firsts], np.append(firsts, len(units))
        self.record_bytes = record_bytes
        self.number, self.progress = 0, Progress()
        #: Its rows, while it has memory for them.
        self.bin: Bin | None = None

    @property
    def distance(self) -> float:
        """How many stretches the run has to begin until it is in this one."""
        return float("inf") if self.progress.now is None else self.number - self.progress.now

    @property
    def nbytes(self) -> int:
        records = max(len(self.indices) * self.record_bytes, self.bin.nbytes if self.bin else 0)
        return records + len(self.indices) * ROW_OVERHEAD


class Bin:
    """A stretch's records, in the order in which their chunks came."""

    def __init__(self, stretch: Stretch) -> None:
        self._indices, self._chunks, self._bounds = stretch.indices, stretch.chunks, stretch.bounds
        self._record_bytes = stretch.record_bytes
        self._places, self._lengths = np.zeros((2, len(stretch.indices)), np.int64)
        self._buffers: list[Bytes] = []
        self._offset = self.nbytes = 0
        self._unread = np.ones(len(stretch.chunks), bool)
        #: How far off the stretch was when it got memory.
        self.first_distance = stretch.distance
        #: The chunks that no read has been begun for, and the rows that none has ended for.
        self.chunks_left, self._rows_left = len(stretch.chunks), len(stretch.indices)
        self.complete = trio.Event()
        self.end(0)

    def next_chunks(self, count: int) -> Indices:
        return self._chunks[np.flatnonzero(self._unread)[:count]]

    def claim(self, chunks: Indices) -> Indices:
        """Its rows in those of `chunks` that it lacks. The caller must `end` as many."""
        places = self._chunks.searchsorted(chunks).clip(max=len(self._chunks) - 1)
        places = places[(self._chunks[places] == chunks) & self._unread[places]]
        self._unread[places] = False
        self.chunks_left -= len(places)
        return runs(self._bounds[places], self._bounds[places + 1] - self._bounds[places])

    def put(self, rows: Indices, records: Records) -> None:
        """`records` lie one after another."""
        first, nbytes = int(records.starts[0]), records.nbytes
        if not self._buffers or self._offset + nbytes > len(self._buffers[-1]):
            size = max(nbytes, self._rows_left * self._record_bytes)
            self._buffers.append(allocate((size,), np.dtype(np.uint8)))
            self._offset = 0
        self._buffers[-1][self._offset :][:nbytes] = records.data[first : first + nbytes]
        place = ((len(self._buffers) - 1) << _OFFSET_BITS) + self._offset
        self._places[rows], self._lengths[rows] = records.starts + (place - first), records.lengths
        self._offset, self.nbytes = self._offset + nbytes, self.nbytes + nbytes

    def end(self, rows: int) -> None:
        """So many rows have been put, or could not be read."""
        self._rows_left -= rows
        if not self._rows_left:
            self.complete.set()

    def get(self, indices: Indices) -> list[Records]:
        """Those of their records that it has."""
        if not self._buffers:
            return []
        at = self._indices.searchsorted(indices).clip(max=len(self._indices) - 1)
        rows = np.flatnonzero((self._indices[at] == indices) & (self._lengths[at] > 0))
        places, lengths = self._places[at[rows]], self._lengths[at[rows]]
        if len(self._buffers) == 1:
            return [Records(rows, self._buffers[0], places, lengths)] if len(rows) else []
        numbers, offsets = np.divmod(places, 1 << _OFFSET_BITS)
        return [
            Records(rows[some], self._buffers[number], offsets[some], lengths[some])
            for number, some in grouped(numbers)
        ]


class Agenda:
    """The stretches of all of a store's readers. The nearest get the memory, so runs share it evenly."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._stretches: set[Stretch] = set()
        self._runs: weakref.WeakValueDictionary[tuple[int, int], Progress] = weakref.WeakValueDictionary()
        self._changed = False

    def add(self, key: Key, stretch: Stretch) -> None:
        stretch.number, stretch.progress = key.stretch, self._runs.setdefault(key[:2], stretch.progress)
        self._stretches.add(stretch)
        self._changed = True

    def remove(self, stretch: Stretch) -> None:
        self._stretches.discard(stretch)
        self._changed = True

    def reach(self, stretch: Stretch) -> None:
        """Its run has come to it."""
        if stretch.distance > 0:
            stretch.progress.now, self._changed = stretch.number, True

    def revise(self, stretch: Stretch, record_bytes: int) -> None:
        """If its records are proving larger than was thought, memory holds fewer stretches."""
        if record_bytes > stretch.record_bytes * 33 // 32:
            stretch.record_bytes, self._changed = record_bytes, True

    def allot(self) -> None:
        """A stretch that has been reached keeps its memory, whatever that takes."""
        if not self._changed:
            return
        room, self._changed = self._budget.unshelved, False
        for stretch in sorted(self._stretches, key=lambda x: (x.distance, x.bin is None)):
            room -= stretch.nbytes
            if stretch.distance <= 0 or (room >= 0 and stretch.progress.now is not None):
                stretch.bin = stretch.bin or Bin(stretch)
            else:
                stretch.bin = None
