"""Whether the chunks that were read are still those of the store that was opened.

A chunk that is not there reads as the fill value, so a store that is being removed would give no error.
"""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np

from ..._data._axes import to_front
from ..._data._columns import Array, Indices
from ..._data._machine import MachineFault, SourceChanged
from ..._data._variable import Box
from .._stamps import Stamp, Survey
from ._nodes import Node
from ._remote import Remote

_log = logging.getLogger("headrace.stages")

_CHUNK_KEY = re.compile(r"(c|[0-9]+)([./][0-9]+)*")
#: A read waits for the count, and a listing gives 1,000 keys for each request.
_MOST_COUNTED_AT_URL = 20_000
#: The places of some chunks along each axis, with one along the samples'.
_Band = tuple[range, ...]


class Watch:
    def __init__(self, node: Node, array: Any, axis: int) -> None:
        self._node, self._array, self._axis, self._name = node, array, axis, node.name
        self._extent = array.shards or array.chunks
        self._grid = [-(-size // max(1, step)) for size, step in zip(array.shape, self._extent, strict=True)]
        self._metadata_key = node.prefix + ("zarr.json" if node.version == 3 else ".zarray")
        self._metadata = node.storage.witness(self._metadata_key, node.name)
        self._has_counted = False

    def cache_facts(self) -> object:
        node = self._node
        return node.storage, node.metadata, self._axis, Survey(node.name, self._stamps)

    def _stamps(self) -> Iterable[Stamp]:
        storage, prefix = self._node.storage, self._node.prefix
        _log.info("Looking at each chunk of %s, to learn whether the cache still holds it.", self._name)
        if (listed := storage.keys(prefix)) is None:
            return storage.stamps([self._metadata_key, *self._keys([tuple(map(range, self._grid))])])
        return storage.stamps([self._metadata_key, *sorted(prefix + key for key in listed)])

    def read(self, take: Callable[[Indices, Box], Array], rows: Indices, box: Box) -> Array:
        """`take(rows, box)`. If the store has changed, that error replaces the result or any other."""
        try:
            found = take(rows, box)
        except Exception as error:
            # Storage that has just failed is not asked about each chunk.
            self._check(rows[:0] if isinstance(error, MachineFault) else rows, box, None)
            raise
        if self._check(rows, box, found) and not self._has_counted:
            self._has_counted = True
            self._log_unwritten()
        return found

    def _check(self, rows: Indices, box: Box, found: Array | None) -> bool:
        try:
            return self._lacks(rows, box, found)
        finally:
            self._metadata.check_unchanged()

    def _lacks(self, rows: Indices, box: Box, found: Array | None) -> bool:
        """True if a chunk of theirs was never written."""
        return bool(self._node.storage.absent(self._keys(self._bands(rows, box)), self._name))

    def _bands(self, rows: Indices, box: Box) -> list[_Band]:
        """The chunks that hold the box of these rows. An empty box is all of a row."""
        step, *steps = to_front(self._extent, self._axis)
        across = [range(x.start // n, -(-x.stop // n)) for x, n in zip(box, steps, strict=False)]
        across = across or list(map(range, to_front(self._grid, self._axis)[1:]))
        return [
            (*across[: self._axis], range(place, place + 1), *across[self._axis :])
            for place in np.unique(rows // step).tolist()
        ]

    def _keys(self, bands: list[_Band]) -> Iterator[str]:
        return (self._key(place) for band in bands for place in product(*band))

    def _key(self, place: tuple[int, ...]) -> str:
        return self._node.prefix + str(self._array.metadata.encode_chunk_key(place))

    def _log_unwritten(self) -> None:
        total, storage = math.prod(self._grid), self._node.storage
        is_slow = isinstance(storage, Remote) and total > _MOST_COUNTED_AT_URL
        keys = None if is_slow else storage.keys(self._node.prefix)
        stored = sum(bool(_CHUNK_KEY.fullmatch(key)) for key in keys or ())
        _log.warning(
            "%s of the %s %s of %s were never written, and read as its fill value, %s. Writers leave out "
            "those that hold nothing else. If they may be lost, pass strict=True.",
            "Some" if keys is None else f"{max(1, total - stored):,}",
            f"{total:,}",
            "shards" if self._array.shards else "chunks",
            self._name,
            self._array.fill_value,
        )


class RemoteWatch(Watch):
    """A server has no folders whose times would tell of a removal, and each look costs a request.

    So only chunks that read as nothing but the fill value are looked for. One is lost if it was seen before,
    or if the first key that was seen has gone too: tools remove a store in the order of its keys.
    """

    def __init__(self, node: Node, array: Any, axis: int) -> None:
        super().__init__(node, array, axis)
        #: The bands in which every chunk has been seen.
        self._whole: set[_Band] = set()
        first = [self._key((0,) * len(self._grid))]
        self._first = [] if node.storage.absent(first, self._name) else first

    def _lacks(self, rows: Indices, box: Box, found: Array | None) -> bool:
        bands = self._bands(rows, box)
        doubted = bands if found is None else self._bands(rows[self._are_blank(found, box)], box)
        keys, first = list(self._keys(doubted)), self._first
        absent = set(self._node.storage.absent(keys + first if keys else (), self._name))
        if lost := absent.intersection([*first, *self._keys([x for x in doubted if x in self._whole])]):
            raise SourceChanged.of(f"{min(lost)!r}, a part of {self._name},", "was removed")
        new = [x for x in bands if x not in self._whole and absent.isdisjoint(self._keys([x]))]
        self._whole.update(new)
        self._first = sorted({*self._first, *self._keys(new), *keys} - absent)[:1]
        return bool(absent)

    def _are_blank(self, found: Array, box: Box) -> Array:
        """For each row, whether its part of some chunk is all fill value."""
        if found.dtype.kind not in "biufcTU":
            return np.ones(len(found), bool)
        fill = self._array.fill_value
        blank: Array = (found == (found.dtype.type() if fill is None else fill)) | (found != found)
        for axis, step in enumerate(np.delete(self._extent, self._axis), 1):
            firsts = np.arange(-(box[axis - 1].start % step) if box else 0, found.shape[axis], step)
            blank = np.logical_and.reduceat(blank, firsts.clip(0), axis)
        return np.asarray(blank.any(axis=tuple(range(1, found.ndim))))


def watch(node: Node, array: Any, axis: int) -> Watch:
    return (RemoteWatch if isinstance(node.storage, Remote) else Watch)(node, array, axis)
