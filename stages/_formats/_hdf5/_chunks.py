"""Chunked datasets. h5py finds the chunks once; reading and inflating them needs no lock."""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._data._axes import to_front
from ..._data._columns import Array, Indices
from ..._data._lock import ProcessLock
from ..._data._variable import Box, Variable, extent, meeting, whole
from .._stamps import state_without
from ._files import Descriptor, File, Held
from ._filters import Filter, inflater, undo

MOST_SAMPLE_BYTES = 2**32
#: So that threads which start together do not each list the same chunks.
_listing = ProcessLock()


class _Index(NamedTuple):
    """The stored chunks, sorted by the first row that each holds, and then by their corners."""

    first_rows: Indices
    #: For each: its offset in the file, its size, its skipped filters, and its corner on the other axes.
    entries: Indices
    #: Whether the offsets were found to be true positions in the file.
    trusted: bool


class Chunked(Variable):
    """`dataset`, which is `name` in `file`, and lies in `home`: another file, behind an external link.

    Shapes and corners have `axis` first, except where they go to h5py.
    """

    def __init__(
        self, file: File, home: File, name: str, dataset: Any, filters: Sequence[Filter], what: str, axis: int
    ) -> None:
        self.shape = self._shape = to_front(dataset.shape, axis)
        self.dtype, self._chunk = dataset.dtype, to_front(dataset.chunks, axis)
        self._axis, self._stored_chunk = axis, dataset.chunks
        self.chunk_rows = self._chunk[0]
        self.whole_chunks = bool(filters) or math.prod(dataset.chunks[:axis]) > 1
        self._file, self._home, self._name, self._filters, self._what = file, home, name, filters, what
        self._descriptor = Held(partial(Descriptor, home))
        inflater()  # If it is missing, say so now and not at the first batch.
        self._index: _Index | None = None
        self._fill: Array | None = None

    def cache_facts(self) -> object:
        return state_without(self, "_index", "_fill")

    def take(self, indices: Indices) -> Array:
        self.check_row_fits(self._what, MOST_SAMPLE_BYTES)
        return self.take_box(indices, whole(self._shape[1:]))

    def chunk_shape(self) -> tuple[int, ...]:
        return self._chunk[1:]

    def take_box(self, indices: Indices, box: Box) -> Array:
        with self._home:
            return self._take(indices, box)

    def _take(self, indices: Indices, box: Box) -> Array:
        result = np.empty((len(indices), *extent(box)), self.dtype)
        if not result.size:
            return result
        index, descriptor = self._listed(), self._descriptor.get()
        corners = [range(x.start - x.start % n, x.stop, n) for x, n in zip(box, self._chunk[1:], strict=True)]
        for first, places, rows in _by_chunk(indices, self._chunk[0]):
            start, stop = index.first_rows.searchsorted((first, first + 1))
            band = index.entries[start:stop]
            entries = (band if result.shape[1:] == self._shape[1:] else _among(band, corners)).tolist()
            if len(entries) < math.prod(map(len, corners)):
                result[places] = self._fill_value(first, entries, corners)
            for offset, size, skipped, *corner in entries:
                values = self._decoded(descriptor, offset, size, skipped, rows) if index.trusted else None
                if values is None:  # HDF5 has the last word: it knows better, or says what is wrong.
                    values = self._through_h5py((first, *corner), self._chunk)[rows]
                target, inside = meeting(box, corner, self._chunk[1:])
                result[places, *target] = values[:, *inside]
        return result

    def _decoded(
        self, descriptor: Descriptor, offset: int, size: int, skipped: int, rows: Indices
    ) -> Array | None:
        row_bytes = math.prod(self._chunk[1:]) * self.dtype.itemsize
        chunk_bytes = row_bytes * self._chunk[0]
        if size > 2 * chunk_bytes + 1024:  # No filter here grows data so much.
            return None
        if self.whole_chunks:
            data = undo(self._filters, skipped, descriptor.read(offset, size), chunk_bytes)
            if data is None:
                return None
            return self._turned(data.view(self.dtype).reshape(self._stored_chunk))[_span(rows)]
        parts = [descriptor.read(offset + row * row_bytes, count * row_bytes) for row, count in runs(rows)]
        raw = b"".join(parts)
        if size != chunk_bytes or len(raw) != len(rows) * row_bytes:
            return None
        return np.frombuffer(raw, self.dtype).reshape(len(rows), *self._chunk[1:])

    def _turned(self, stored: Array) -> Array:
        return np.moveaxis(stored, self._axis, 0) if self._axis else stored

    def _fill_value(self, first: int, entries: list[list[int]], corners: list[range]) -> Array:
        """What a chunk that was never written reads as. Several settings decide that, so HDF5 is asked."""
        if self._fill is None:
            stored = {tuple(entry[3:]) for entry in entries}
            corner = next(corner for corner in itertools.product(*corners) if corner not in stored)
            self._fill = self._through_h5py((first, *corner), [1] * len(self._chunk)).reshape(())
        return self._fill

    def _through_h5py(self, corner: Sequence[int], sides: Sequence[int]) -> Array:
        rows, *box = (slice(start, start + side) for start, side in zip(corner, sides, strict=True))
        box.insert(self._axis, rows)
        with self._file.blamed(f"the chunk at {tuple(edge.start for edge in box)} of {self._what}"):
            return self._turned(self._file.open(self._name)[*box])

    def _listed(self) -> _Index:
        if self._index is None:
            with _listing(), self._file.blamed(self._what):
                self._index = self._index or self._list_chunks(self._file.open(self._name))
        return self._index

    def _list_chunks(self, dataset: Any) -> _Index:
        found = array("Q")
        dataset.id.chunk_iter(
            lambda chunk: found.extend(
                (chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset)
            )
        )
        table = np.array(found, np.uint64).astype(np.int64).reshape(-1, 3 + len(self._chunk))
        table, along = table[(table[:, 3:] < dataset.shape).all(axis=1)], 3 + self._axis
        table = table[np.lexsort([*table[:, :2:-1].T, table[:, along]])]
        trusted = True
        if len(table):  # Some versions of HDF5 leave the user block out of the offsets.
            offset, size, _, *corner = table[-1].tolist()
            trusted = dataset.id.read_direct_chunk(corner)[1] == self._descriptor.get().read(offset, size)
        return _Index(table[:, along].copy(), np.delete(table, along, axis=1), trusted)


def _among(entries: Indices, corners: Sequence[range]) -> Indices:
    """Those of one band of rows that have these corners."""
    for column, wanted in enumerate(corners, 3):
        along = entries[:, column]
        if column == 3:  # A band may have millions, which are sorted by this one.
            entries = entries[slice(*along.searchsorted((wanted.start, wanted.stop)))]
        else:
            entries = entries[(wanted.start <= along) & (along < wanted.stop)]
    return entries


def runs(rows: Indices) -> list[tuple[int, int]]:
    """The first row and the length of each run of consecutive rows."""
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    return [(int(rows[start]), stop - start) for start, stop in itertools.pairwise(edges)]


def _by_chunk(indices: Indices, height: int) -> Iterator[tuple[int, Indices | slice, Indices]]:
    """For each chunk's first row: the places of its rows among `indices`, and those rows within it."""
    order = indices.argsort(kind="stable")
    numbers, rows = np.divmod(indices[order], height)
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(indices)]
    for start, stop in itertools.pairwise(edges):
        yield int(numbers[start]) * height, _span(order[start:stop]), rows[start:stop]


def _span(rows: Indices) -> Indices | slice:
    """Consecutive rows as a slice, which saves a copy."""
    consecutive = len(rows) == 1 or (np.diff(rows) == 1).all()
    return slice(rows[0], rows[-1] + 1) if consecutive else rows
