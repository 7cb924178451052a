"""The latest chunks of data that does not fit, for an order that goes through a few at a time."""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import trio

from ...pipeline._tasks import gather
from ._amplification import Amplification
from ._ownership import Ownership, grouped
from ._records import Indices, Records, Source


@dataclass
class _Chunk:
    reading: trio.Lock = field(default_factory=trio.Lock)
    records: Records | None = None


class RecentChunks:
    def __init__(self, source: Source, ownership: Ownership, capacity: int) -> None:
        self._source = source
        self._ownership = ownership
        self._capacity = capacity
        self._chunks: OrderedDict[int, _Chunk] = OrderedDict()
        self._bytes = 0
        self._limiter = trio.CapacityLimiter(source.calls)
        remedy = "Give ByChunk a smaller window, or the DataStore more memory."
        self._amplification = Amplification(source.name, 2 * ownership.samples, remedy)

    async def get(self, indices: Indices) -> list[Records]:
        self._amplification.add(used=len(indices))
        groups = grouped(self._ownership.unit_of(indices))
        return await gather([partial(self._from_chunk, unit, indices, rows) for unit, rows in groups])

    async def _from_chunk(self, unit: int, indices: Indices, rows: Indices) -> Records:
        whole = self._ownership.indices_of(np.array([unit]))
        chunk = self._chunks.setdefault(unit, _Chunk())
        self._chunks.move_to_end(unit)
        async with chunk.reading:
            if chunk.records is None:
                async with self._limiter:
                    chunk.records = await self._source.read(whole)
                self._amplification.add(read=len(whole))
                self._bytes += chunk.records.nbytes
                self._evict()
        # A view would keep an evicted chunk alive for as long as the batch waits.
        return chunk.records.pick(indices[rows] - whole[0])._replace(rows=rows).packed()

    def _evict(self) -> None:
        for unit, chunk in list(self._chunks.items()):
            if self._bytes <= self._capacity:
                return
            if chunk.records is not None:
                self._bytes -= chunk.records.nbytes
                del self._chunks[unit]
