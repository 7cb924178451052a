"""Records of bytes in a packed buffer."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import trio
from numpy.typing import NDArray

from ...pipeline._internal import allocate
from .._ranks._comm import Bytes as Bytes

T = TypeVar("T")
Indices: TypeAlias = NDArray[np.int64]

#: Copying less than this takes less time than a hop to a thread.
_COPY_ON_LOOP = 2**20


class Records(NamedTuple):
    """Some of the records that were asked for. `data` may hold others too, and must not be changed."""

    #: Each record's place among the indices that were asked for.
    rows: Indices
    data: Bytes
    starts: Indices
    lengths: Indices
    #: Whether they lack a `Landing`'s span, which is in its target already.
    cut: bool = False

    @classmethod
    def end_to_end(cls, rows: Indices, data: Bytes, lengths: Indices, *, cut: bool = False) -> "Records":
        return cls(rows, data, lengths.cumsum() - lengths, lengths, cut)

    @classmethod
    def blank(cls, rows: Indices, lengths: Indices) -> "Records":
        """Room for records of these lengths, one after another."""
        return cls.end_to_end(rows, allocate((int(lengths.sum()),), np.dtype(np.uint8)), lengths)

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum())

    def pick(self, which: Any) -> "Records":
        return self._replace(rows=self.rows[which], starts=self.starts[which], lengths=self.lengths[which])

    def at(self, rows: Indices) -> "Records":
        """The same records, for a request in which those that they answered stand at `rows`."""
        return self._replace(rows=rows[self.rows])

    def each(self) -> list[Bytes]:
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [self.data[start : start + length] for start, length in spans]

    def items(self, size: int) -> NDArray[np.void]:
        """A view with an item of `size` bytes at every byte of `data`, for gathering by offset."""
        return np.ndarray(len(self.data) - size + 1, f"V{size}", self.data.data, 0, (1,))

    def block(self, size: int) -> Bytes:
        """A copy of each record's first `size` bytes, one after another."""
        return self.items(size)[self.starts].view(np.uint8)

    def packed(self) -> "Records":
        """A copy of these records, one after another."""
        even = (self.lengths == self.lengths[0]).all()
        data = self.block(int(self.lengths[0])) if even else np.concatenate(self.each())
        return Records.end_to_end(self.rows, data, self.lengths)


class Span(NamedTuple):
    """The bytes of one large field, in records of one layout.

    They are sent from the shelves straight into the batch, where other bytes are packed and then unpacked.
    """

    layout: int
    offset: int
    size: int

    def cut_from(self, records: Records) -> tuple[Records, list[Bytes]]:
        """The records without this span, and each one's span."""
        start, end, whole = self.offset, self.offset + self.size, records.each()
        data = np.concatenate([part for record in whole for part in (record[:start], record[end:])])
        rests = Records.end_to_end(records.rows, data, records.lengths - self.size, cut=True)
        return rests, [record[start:end] for record in whole]


class Landing(NamedTuple):
    span: Span
    #: A row for each index that was asked for.
    target: Bytes

    def restored(self, records: Records) -> Records:
        """Records that were cut, made whole again."""
        start, pairs = self.span.offset, zip(records.each(), self.target[records.rows], strict=True)
        data = np.concatenate([part for rest, span in pairs for part in (rest[:start], span, rest[start:])])
        return Records.end_to_end(records.rows, data, records.lengths + self.span.size)


class Source(Protocol):
    """What a cache reads from."""

    name: str
    length: int
    #: The first index of each chunk, from 0, or None if samples are read singly.
    chunks: Indices | None
    #: Whether reading one sample may cost as much as reading its whole chunk.
    whole_chunks: bool
    #: Whether it keeps its samples on this host's disk itself, so that a spill would only take their room.
    has_copy: bool
    #: How many samples of several chunks to read in one call, if they are wanted at the same time.
    read_together: int
    #: What it takes to understand the records, by a number that is the same on every rank.
    layouts: dict[int, Any]

    @property
    def calls(self) -> int:
        """How many reads may be under way at once. It changes as they are tuned."""

    async def read(self, indices: Indices) -> Records:
        """The records of `indices`, in that order, one after another."""

    def held_open(self) -> AbstractAsyncContextManager[object]:
        """Keeps the reader open between reads."""

    def close(self) -> None:
        """Called when no rank will ask for its samples again."""


async def copy_soon(nbytes: int, function: Callable[..., T], *args: Any) -> T:
    """Call a function that moves `nbytes`, on a thread if that would hold up the loop."""
    return function(*args) if nbytes < _COPY_ON_LOOP else await trio.to_thread.run_sync(function, *args)
