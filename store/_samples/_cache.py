"""One reader's records, spread over the ranks. Its coroutines run on the background loop."""

import logging
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ...pipeline._internal import StoreStatistics, background, gather
from .._ranks._group import Group
from ._ownership import Filling, Ownership, grouped
from ._recent import RecentChunks
from ._records import Bytes, Indices, Landing, Records, Source, Span, copy_soon
from ._shelves import Shelves

_log = logging.getLogger("headrace.store")

_Answer = tuple[list[Records], dict[int, Any]]


class Cache:
    """Shelves that are the host's hold every rank's samples, once those are preloaded."""

    def __init__(
        self, number: int, source: Source, group: Group, ownership: Ownership, shelves: Shelves
    ) -> None:
        self.number = number
        self.source = source
        self.group = group
        self.ownership = ownership
        self.shelves = shelves
        #: Whether batches need other ranks' samples.
        self.exchanges = group.size > 1 and not shelves.per_host
        self.filling = Filling(source, ownership, shelves)
        #: Set by a loader whose order goes through the chunks a few at a time.
        self.chunk_wise = False
        self._recent: RecentChunks | None = None
        self._said_full = False
        self._hits = self._misses = self._exchanged = 0

    def statistics(self) -> StoreStatistics:
        """Any thread may call this."""
        recent = 0 if self._recent is None else self.shelves.budget.recent_bytes
        return StoreStatistics(self._hits, self._misses, self.shelves.used[0] + recent, self._exchanged)

    def close(self) -> None:
        """Free what it holds, once no rank will ask again. Safe in a finalizer."""
        self._said_full, self.chunk_wise = True, False
        self.shelves.close()
        self.source.close()
        if self._recent is not None:
            background.submit(self._recent.clear)

    async def fetch_own(self, indices: Indices) -> list[Records]:
        """The records of those `indices` that need no other rank."""
        if not self.exchanges:
            return await self._get(indices, keeping=not self.shelves.per_host)
        rows = np.flatnonzero(self.ownership.owner_of(indices) == self.group.rank)
        return [records.at(rows) for records in await self._get(indices[rows], keeping=True)]

    async def fetch_others(self, indices: Indices, landing: Landing | None = None) -> list[Records]:
        """The records of the rest, by one request to each rank that owns some."""
        asks = [
            partial(self._ask, owner, indices, rows, landing)
            for owner, rows in grouped(self.ownership.owner_of(indices))
            if owner != self.group.rank
        ]
        return [records for answer in await gather(asks) for records in answer]

    async def load(self, indices: Indices) -> None:
        """Put own samples on the shelves, as far as they fit."""
        await self.filling.fill(indices)
        if not self.shelves.full:
            await self._read_rest(self.filling.missing(indices), keeping=True)

    async def serve(self, request: tuple[Indices, Span | None]) -> tuple[_Answer, list[Bytes]]:
        indices, span = request
        found = await self._get(indices, keeping=True)
        self._exchanged += sum(records.nbytes for records in found)
        layouts = dict(self.source.layouts)
        if span is None or list(layouts) != [span.layout]:
            packed = await copy_soon(sum(x.nbytes for x in found), lambda: [x.packed() for x in found])
            return (packed, layouts), []
        rests, spans = zip(*map(span.cut_from, found), strict=True)
        by_row = dict(zip(np.concatenate([x.rows for x in rests]).tolist(), chain(*spans), strict=True))
        return (list(rests), layouts), [by_row[row] for row in range(len(indices))]

    async def _ask(
        self, owner: int, indices: Indices, rows: Indices, landing: Landing | None
    ) -> list[Records]:
        post = self.group.post
        assert post is not None
        places = [] if landing is None else [landing.target[row] for row in rows.tolist()]
        request = (indices[rows], landing and landing.span)
        parts, layouts = await post.ask(owner, self.number, request, places)
        self.source.layouts.update(layouts)
        self._exchanged += sum(records.nbytes for records in parts)
        # These came apart from the records, straight into the batch.
        if landing is not None and list(layouts) == [landing.span.layout]:
            self._exchanged += sum(place.nbytes for place in places)
        return [records.at(rows) for records in parts]

    async def _get(self, indices: Indices, *, keeping: bool) -> list[Records]:
        missing = await self.filling.fill(indices) if keeping else 0
        found = await self.shelves.get(self.filling.slot_of(indices))
        absent = np.ones(len(indices), bool)
        for records in found:
            absent[records.rows] = False
        rows = np.flatnonzero(absent)
        misses = max(missing, len(rows))
        self._hits, self._misses = self._hits + len(indices) - misses, self._misses + misses
        return found + [records.at(rows) for records in await self._read_rest(indices[rows], keeping=keeping)]

    async def _read_rest(self, indices: Indices, *, keeping: bool) -> list[Records]:
        """Samples that did not fit, or whose chunk cannot be read whole."""
        if not len(indices):
            return []
        if self.shelves.full:
            self._note_full()
            if self._recent is not None:
                return await self._recent.get(indices)
        records = await self.source.read(indices)
        if keeping and not self.shelves.full:
            await self.shelves.keep(self.filling.slot_of(indices), records)
        return [records]

    def _note_full(self) -> None:
        if self.chunk_wise and not self.shelves.per_host and self._recent is None:
            # A fixed part of the data would save little; the same bytes can hold the chunks in use.
            self.shelves.give_up_memory()
            self._recent = RecentChunks(self.source, self.ownership, self.shelves.budget)
        elif not self._said_full and self._recent is None:
            self._said_full = True
            _log.warning(
                "The store is full at %.0f MB on rank %d, so the rest of %s is read again in each epoch. "
                "Give the DataStore more memory or a spill folder, or use more ranks.",
                sum(self.shelves.used) / 1e6,
                self.group.rank,
                self.source.name,
            )
