"""Records of bytes in a packed buffer."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import trio
from numpy.typing import NDArray

from ...pipeline._buffers import allocate

T = TypeVar("T")
Bytes: TypeAlias = NDArray[np.uint8]
Indices: TypeAlias = NDArray[np.int64]

#: A record this large is worth a copy or a message of its own; smaller ones are moved together.
LARGE_RECORD = 2**17
#: Copying less than this takes less time than a hop to a thread.
_COPY_ON_LOOP = 2**19


class Records(NamedTuple):
    """Some of the records that were asked for. `data` may hold others too, and must not be changed."""

    #: Each record's place among the indices that were asked for.
    rows: Indices
    data: Bytes
    starts: Indices
    lengths: Indices

    @classmethod
    def blank(cls, rows: Indices, lengths: Indices) -> "Records":
        """Room for records of these lengths, one after another."""
        return cls(
            rows, allocate((int(lengths.sum()),), np.dtype(np.uint8)), lengths.cumsum() - lengths, lengths
        )

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum())

    def pick(self, which: Any) -> "Records":
        return Records(self.rows[which], self.data, self.starts[which], self.lengths[which])

    def at(self, rows: Indices) -> "Records":
        """The same records, for a request in which those that they answered stand at `rows`."""
        return self._replace(rows=rows[self.rows])

    def each(self) -> list[Bytes]:
        spans = zip(self.starts.tolist(), self.lengths.tolist(), strict=True)
        return [self.data[start : start + length] for start, length in spans]

    def block(self, offset: int, size: int) -> Bytes:
        """A copy of `size` bytes from `offset` into each record, one row per record."""
        windows: Bytes = np.ndarray((len(self.data) - size + 1, size), np.uint8, self.data.data, 0, (1, 1))
        return windows[self.starts + offset]

    def packed(self) -> "Records":
        """A copy of these records, one after another."""
        even = (self.lengths == self.lengths[0]).all()
        data = self.block(0, int(self.lengths[0])).reshape(-1) if even else np.concatenate(self.each())
        return Records(self.rows, data, self.lengths.cumsum() - self.lengths, self.lengths)

    def for_sending(self) -> list["Records"]:
        """These records and no other bytes: small ones packed into one buffer, large ones where they lie."""
        large = self.lengths >= LARGE_RECORD
        alone = zip(self.rows[large], self.pick(large).each(), strict=True)
        parts = [Records(np.array([row]), x, np.zeros(1, np.int64), np.array([len(x)])) for row, x in alone]
        return parts if large.all() else [*parts, self.pick(~large).packed()]


class Source(Protocol):
    """What a cache reads from."""

    name: str
    length: int
    #: The first index of each chunk, from 0, or None if samples are read singly.
    chunks: Indices | None
    #: How many reads may be under way at once.
    calls: int
    #: What it takes to understand the records, by a number that is the same on every rank.
    layouts: dict[int, Any]

    async def read(self, indices: Indices) -> Records:
        """The records of `indices`, in that order, one after another."""

    def held_open(self) -> AbstractAsyncContextManager[object]:
        """Keeps the reader open between reads."""

    def close(self) -> None:
        """Called when no rank will ask for its samples again."""


async def copy_soon(nbytes: int, function: Callable[..., T], *args: Any) -> T:
    """Call a function that moves `nbytes`, on a thread if that would hold up the loop."""
    return function(*args) if nbytes < _COPY_ON_LOOP else await trio.to_thread.run_sync(function, *args)
