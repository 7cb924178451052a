"""Undoing HDF5's three common filters, with calls that release the GIL."""

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..._data._columns import Array
from ..._data._extras import require

GZIP, SHUFFLE, FLETCHER32 = 1, 2, 3
_CHECKSUM_BYTES = 4
_MODULUS = 65535
_BLOCK_WORDS = 256


class Filter(NamedTuple):
    code: int
    values: tuple[int, ...]


def can_undo(filters: Sequence[Filter]) -> bool:
    codes = [code for code, _ in filters]
    # A writer may leave the chunks at the edges unfiltered, and h5py does not tell. Such a chunk fails to
    # inflate or has no checksum, but shuffle alone would scramble it unnoticed.
    return set(codes) <= {GZIP, SHUFFLE, FLETCHER32} and set(codes) != {SHUFFLE}


def undo(filters: Sequence[Filter], skipped: int, stored: bytes, size: int) -> Array | None:
    """A chunk's `size` bytes, or `None` if anything is amiss. `skipped` has a bit for each filter."""
    data: Array | None = np.frombuffer(stored, np.uint8)
    for place, (code, values) in reversed(list(enumerate(filters))):
        if data is None or skipped >> place & 1:
            continue
        if code == GZIP:
            data = _inflated(data, size + _CHECKSUM_BYTES)
        elif code == SHUFFLE:
            data = _unshuffled(data, values[0]) if values and values[0] else None
        else:
            data = _verified(data)
    return data if data is not None and len(data) == size else None


@cache
def inflater() -> ModuleType:
    """ISA-L, which has zlib's interface and is faster."""
    return require("isal.isal_zlib", extra="hdf5")


def _inflated(data: Array, most: int) -> Array | None:
    library = inflater()
    stream = library.decompressobj()
    try:
        # With a byte to spare, so that it goes on to the stream's own checksum.
        inflated = stream.decompress(data, most + 1)
    except library.error:
        return None
    return np.frombuffer(inflated, np.uint8) if stream.eof else None


def _unshuffled(data: Array, width: int) -> Array:
    count = len(data) // width
    if width == 1 or count <= 1:
        return data
    whole = count * width
    result = np.empty_like(data)
    result[whole:] = data[whole:]
    # A plane at a time is several times faster than one transposed copy.
    for place, plane in enumerate(data[:whole].reshape(width, count)):
        result[place:whole:width] = plane
    return result


def _verified(data: Array) -> Array | None:
    """The bytes before their Fletcher-32 checksum, if they match it."""
    if len(data) <= _CHECKSUM_BYTES:
        return None
    body = data[:-_CHECKSUM_BYTES]
    stored = [half % _MODULUS for half in data[-_CHECKSUM_BYTES:].view("<u2").tolist()]
    return body if stored == _fletcher_sums(body) else None


def _fletcher_sums(body: Array) -> list[int]:
    """The sum of the big-endian words, and the sum of their running sums."""
    words = -(-len(body) // 2)
    # Zeros in front change neither sum, and make whole blocks, whose row and column sums give both.
    lead = 2 * (-words % _BLOCK_WORDS)
    padded = np.zeros(lead + 2 * words, np.uint8)
    padded[lead : lead + len(body)] = body
    blocks = padded.view(">u2").reshape(-1, _BLOCK_WORDS)
    rows, columns = (blocks.sum(axis, dtype=np.int64) % _MODULUS for axis in (1, 0))
    within = int(columns @ np.arange(_BLOCK_WORDS, 0, -1))
    across = int(rows @ (np.arange(len(rows) - 1, -1, -1) % _MODULUS))
    return [int(rows.sum()) % _MODULUS, (within + _BLOCK_WORDS * across) % _MODULUS]
