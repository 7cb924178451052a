"""Megatron's indexed data set: bare tokens in a `.bin`, and an `.idx` that tells their type and documents.

After its header, the index has each sequence's length in tokens (int32), each sequence's offset in bytes
(int64), and the first sequence of each document, followed by the count of sequences (int64). It may be larger
than memory, so it is searched where it lies.
"""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from ..._data._columns import Indices
from .._files import head_of
from .._versions import FileVersion
from ._flat import check_type
from ._runs import Stored, placed, spans

_SIGNATURE = b"MMIDIDX\0\0" + struct.pack("<Q", 1)
#: The signature with the version, the code of the type, and the lengths of the lists.
_HEADER = struct.Struct("<17sBQQ")
_TYPES = dict(enumerate(map(np.dtype, ["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"]), 1))
#: So many entries at each end of the index are checked on opening, and the others as they are used.
_CHECKED = 4096
#: The entries that one step of a search reads.
_WINDOW = 64


class Megatron(Stored):
    has_documents = True

    def __init__(self, path: Path, index: Path, given: np.dtype[Any] | None) -> None:
        file, self._index = FileVersion.of(path), FileVersion.of(index)
        signature, code, count, entries = _HEADER.unpack_from(head_of(index).ljust(_HEADER.size, b"\0"))
        if signature != _SIGNATURE or code not in _TYPES:
            raise ValueError(
                f"{self._index.source} is not an index of Megatron's, in version 1: it starts with "
                f"{signature!r}. To read {file.source} as bare tokens, move the index away and give dtype."
            )
        check_type(self._index.source, dtype := _TYPES[code], given)
        super().__init__(file, 0, file.size // dtype.itemsize, dtype)
        if self._index.size != (needed := _HEADER.size + 12 * count + 8 * entries) or not entries:
            raise ValueError(
                f"{self._index.source} is cut off, damaged or multimodal: its header describes {needed:,} "
                f"bytes, but it has {self._index.size:,}. Copy or write it again."
            )
        self._lengths = Stored(self._index, _HEADER.size, count, np.dtype("<i4"))
        self._offsets = Stored(self._index, _HEADER.size + 4 * count, count, np.dtype("<i8"))
        self._firsts = Stored(self._index, _HEADER.size + 12 * count, entries, np.dtype("<i8"))
        self._check_ends()

    def _check_ends(self) -> None:
        count = self._offsets.size
        lows, highs = _ends(count)
        offsets, lengths = _between(self._offsets, lows, highs), _between(self._lengths, lows, highs)
        described = int(offsets[-1]) + int(lengths[-1]) * self.dtype.itemsize if count else 0
        if described != self._file.size:
            raise self._fault(
                f"it describes {described:,} bytes of tokens, but there are {self._file.size:,}"
            )
        if count and offsets[0]:
            raise self._fault(f"its first sequence begins at byte {offsets[0]:,}")
        self._checked_offsets(lows, highs)
        firsts = _between(self._firsts, *_ends(self._firsts.size))
        if firsts[0] or firsts[-1] != count or (np.diff(firsts) < 0).any():
            raise self._fault(f"its documents do not run through its {count:,} sequences in order")

    def beginnings(self, starts: Indices, sizes: Indices) -> Indices:
        width, count, n = self.dtype.itemsize, self._offsets.size, len(starts)
        edges = _search(self._offsets, np.concatenate([starts, starts + sizes]) * width, self._file.size)
        # With the sequence in which each piece begins, so that all of the piece is vouched for.
        lows, highs = np.maximum(edges[:n] - 1, 0), edges[n:]
        offsets = self._checked_offsets(lows, highs)
        documents = _search(self._firsts, edges, count)
        if (documents[:n] > documents[n:]).any():
            raise self._fault("its documents are out of order")
        pieces, _ = spans(documents[:n], documents[n:])
        firsts = _between(self._firsts, documents[:n], documents[n:])
        if ((firsts < edges[pieces]) | (firsts >= highs[pieces])).any():
            raise self._fault("its documents are out of order")
        return placed(offsets[placed(firsts, pieces, lows, highs - lows)] // width, pieces, starts, sizes)

    def _checked_offsets(self, lows: Indices, highs: Indices) -> Indices:
        """Those of these sequences, each of which must end where the next begins."""
        if (lows > highs).any():
            raise self._fault("its sequences are out of order")
        count, (_, numbers) = self._offsets.size, spans(lows, highs)
        offsets, lengths = _between(self._offsets, lows, highs), _between(self._lengths, lows, highs)
        following = np.full(len(numbers), self._file.size)
        following[numbers + 1 < count] = _between(self._offsets, lows + 1, np.minimum(highs + 1, count))
        if (wrong := (lengths < 0) | (offsets + lengths * np.int64(self.dtype.itemsize) != following)).any():
            raise self._fault(f"sequence {numbers[wrong][0]:,} does not end where the next begins")
        return offsets

    def _fault(self, what: str) -> ValueError:
        return ValueError(
            f"{self._index.source} disagrees with {self.source}: {what}. One is cut off or damaged, or they "
            "are from different runs. Copy or write both again."
        )


def _ends(count: int) -> tuple[Indices, Indices]:
    head = min(count, _CHECKED)
    return np.array([0, max(head, count - _CHECKED)]), np.array([head, count])


def _between(values: Stored, lows: Indices, highs: Indices) -> Indices:
    some = lows < highs
    return values.read(lows[some], (highs - lows)[some])


def _search(values: Stored, targets: Indices, most: int) -> Indices:
    """How many of `values`, which rise from 0 to `most`, are below each target.

    Documents are much alike on average, so a few guesses by proportion get there. Every third step halves
    what is left, whatever the values are.
    """
    found, left, width = np.empty_like(targets), np.arange(len(targets)), min(_WINDOW, values.size)
    low, high = np.zeros_like(targets), np.full_like(targets, values.size)
    below, above, step = np.zeros(len(targets)), np.full(len(targets), float(most)), 0
    while len(left):
        step += 1
        share = ((targets - below) / np.maximum(above - below, 1)).clip(0, 1) if step % 3 else 0.5
        guess = low + ((high - low) * share).astype(np.int64)
        first = np.maximum(np.minimum(guess - width // 2, high - width), low).clip(max=values.size - width)
        window = values.read(first, np.full_like(first, width)).reshape(-1, width)
        under = (window < targets[:, np.newaxis]).sum(axis=1)
        low, below = np.where(under > 0, first + under, low), np.where(under > 0, window[:, -1], below)
        high, above = (
            np.where(under < width, first + under, high),
            np.where(under < width, window[:, 0], above),
        )
        found[left], more = low, low < high
        left, targets, low, high = left[more], targets[more], low[more], high[more]
        below, above = below[more], above[more]
    return found
