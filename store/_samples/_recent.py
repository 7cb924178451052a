"""Chunks of data that does not fit: keeping the latest, and noticing when far more is read than used."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import trio

from ...pipeline._internal import current_meter, gather
from ._ownership import Ownership, grouped
from ._records import Indices, Records, Source
from ._shelves import Budget

_log = logging.getLogger("headrace.store")

_HIGH = 4


class Amplification:
    """Warns once when, after `grace` samples have been read, several are read for each that is used.

    With `metered`, what is read also counts in the statistics of the stage that asked for it.
    """

    def __init__(self, name: str, grace: int, remedy: str, *, metered: bool = True) -> None:
        self._metered = metered
        self._name = name
        self._grace = grace
        self._remedy = remedy
        self._read = self._used = 0
        self._warned = False

    def add(self, *, read: int = 0, used: int = 0) -> None:
        if self._metered and (meter := current_meter.get()) is not None:
            meter.decoded += read
        self._read += read
        self._used += used
        if not self._warned and self._read > max(self._grace, _HIGH * self._used) and self._used:
            self._warned = True
            _log.warning(
                "Read amplification is %.0f: %s is read in whole chunks, of which little is used. %s",
                self._read / self._used,
                self._name,
                self._remedy,
            )


@dataclass
class _Chunk:
    owner: "RecentChunks"
    reading: trio.Lock = field(default_factory=trio.Lock)
    records: Records | None = None


class RecentChunks:
    """For an order that goes through a few chunks at a time."""

    def __init__(self, source: Source, ownership: Ownership, budget: Budget) -> None:
        self._source = source
        self._ownership = ownership
        self._budget = budget
        self._limiter = trio.CapacityLimiter(source.calls)
        remedy = "Give ByChunk a smaller window, or the DataStore more memory."
        self._amplification = Amplification(source.name, 2 * ownership.samples, remedy, metered=False)

    async def get(self, indices: Indices) -> list[Records]:
        self._amplification.add(used=len(indices))
        groups = grouped(self._ownership.unit_of(indices))
        return await gather([partial(self._from_chunk, unit, indices, rows) for unit, rows in groups])

    async def _from_chunk(self, unit: int, indices: Indices, rows: Indices) -> Records:
        whole = self._ownership.indices_of(np.array([unit]))
        chunk: _Chunk = self._budget.recent.setdefault((self, unit), _Chunk(self))
        self._budget.recent.move_to_end((self, unit))
        async with chunk.reading:
            if chunk.records is None:
                self._limiter.total_tokens = self._source.calls
                async with self._limiter:
                    chunk.records = await self._source.read(whole)
                self._amplification.add(read=len(whole))
                if self._budget.recent.get((self, unit)) is chunk:
                    self._budget.recent_bytes += chunk.records.nbytes
                self._evict()
        # A view would keep an evicted chunk alive for as long as the batch waits.
        return chunk.records.pick(indices[rows] - whole[0])._replace(rows=rows).packed()

    async def clear(self) -> None:
        for key in [key for key, chunk in self._budget.recent.items() if chunk.owner is self]:
            self._forget(key)

    def _evict(self) -> None:
        for key, chunk in list(self._budget.recent.items()):
            if self._budget.room >= 0:
                return
            if chunk.records is not None:
                self._forget(key)

    def _forget(self, key: Hashable) -> None:
        if (records := self._budget.recent.pop(key).records) is not None:
            self._budget.recent_bytes -= records.nbytes
