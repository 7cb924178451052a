"""One reader's records, spread over the ranks. Its coroutines run on the background loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import trio

from ...pipeline._internal import StoreStatistics, background, current_meter, gather
from .._ranks._group import Group
from ._filling import Filling
from ._overflow import Household, Tenant, show_first_pass
from ._ownership import grouped
from ._passes import Passes
from ._records import Bytes, Indices, Landing, Records, Span, copy_soon
from ._stretches import Key


class _Fetch(NamedTuple):
    indices: Indices
    span: Span | None
    key: Key | None


class _Notice(NamedTuple):
    key: Key
    #: The rows that will be fetched under that key, or None once they have been.
    indices: Indices | None = None
    record_bytes: int = 0


class Cache:
    """Shelves that are the host's hold every rank's samples, once those are preloaded."""

    def __init__(self, number: int, group: Group, tenant: Tenant, household: Household) -> None:
        self.number, self.group, self.tenant, self.household = number, group, tenant, household
        self.source, self.ownership, self.shelves = tenant.source, tenant.ownership, tenant.shelves
        #: Whether batches need other ranks' samples.
        self.exchanges = group.size > 1 and not self.shelves.per_host
        self.filling = Filling(tenant)
        self._passes = Passes(tenant, household.agenda, self._get_plainly)
        self._arranged_for: tuple[bool, ...] = ()
        self._bar: background.Job[None] | None = None
        self._hits = self._misses = self._exchanged = self._others_gathered_bytes = 0
        household.tenants.add(tenant)

    def statistics(self) -> StoreStatistics:
        """Any thread may call this."""
        memory = self.shelves.used[0] + self._passes.nbytes
        return StoreStatistics(self._hits, self._misses, memory, self._exchanged)

    def close(self) -> None:
        """Free what it holds, once no rank will ask again. Safe in a finalizer."""
        self.household.leave(self.tenant)
        self.tenant.told = True
        self.shelves.close()
        self.source.close()
        if self.tenant.gathers:
            background.submit(self._passes.clear)

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """While a run has the reader open. After it, `settle` waits for the reads that it began."""
        self._passes.users += 1
        try:
            yield
        finally:
            self._passes.users -= 1
            if self._bar is not None:
                self._bar.cancel()

    async def settle(self) -> None:
        await self._passes.settle()
        await self.filling.settle()

    @property
    def gathered_bytes(self) -> int:
        """The size of a record, if runs should `announce` what they will fetch, and otherwise 0."""
        return max(self.tenant.record_bytes * self.tenant.gathers, self._others_gathered_bytes)

    async def announce(self, key: Key, indices: Indices) -> None:
        """Tell the owners which rows will be fetched under `key`. A `Ticket` must withdraw it."""
        shares = dict(await copy_soon(8 * indices.nbytes, self._by_owner, indices))
        notices = [
            _Notice(key, shares.get(owner, indices[:0]), self.gathered_bytes)
            for owner in range(self.group.size)
        ]
        await gather([partial(self._notify, *pair) for pair in enumerate(notices)])

    def _by_owner(self, indices: Indices) -> list[tuple[int, Indices]]:
        if self.group.size == 1:
            return [(0, indices)]
        return [(owner, indices[rows]) for owner, rows in grouped(self.ownership.owner_of(indices))]

    async def _notify(self, owner: int, notice: _Notice) -> None:
        if (post := self.group.post) is None or owner == self.group.rank:
            await self._take_notice(notice)
        else:
            await post.ask(owner, self.number, notice)

    def withdraw(self, key: Key) -> None:
        self._passes.withdraw(key)
        for owner in range(self.group.size):
            if self.group.post is not None and owner != self.group.rank:
                self.group.post.tell(owner, self.number, _Notice(key))

    async def _take_notice(self, notice: _Notice) -> None:
        if notice.indices is None:
            self._passes.withdraw(notice.key)
            return
        self.tenant.asked = True
        if not self.tenant.samples_measured:
            self.tenant.record_bytes = notice.record_bytes
        if not self.tenant.gathers:
            await self.household.arrange()
        await self._passes.announce(notice.key, notice.indices, self.tenant.record_bytes)

    async def fetch_own(
        self, indices: Indices, key: Key | None = None, landing: Landing | None = None
    ) -> list[Records]:
        """The records of those `indices` that need no other rank. Some may be cut for `landing`."""
        self._passes.meter = current_meter.get() or self._passes.meter
        if not self.exchanges:
            return await self._get(indices, key, landing, keeping=not self.shelves.per_host)
        rows = np.flatnonzero(self.ownership.owner_of(indices) == self.group.rank)
        return [records.at(rows) for records in await self._get(indices[rows], key)]

    async def fetch_others(
        self, indices: Indices, landing: Landing | None = None, key: Key | None = None
    ) -> list[Records]:
        """The records of the rest, by one request to each rank that owns some."""
        asks = [
            partial(self._ask, owner, indices, rows, landing, key)
            for owner, rows in grouped(self.ownership.owner_of(indices))
            if owner != self.group.rank
        ]
        return [records for answer in await gather(asks) for records in answer]

    async def load(self, indices: Indices) -> None:
        """Put own samples on the shelves, as far as they fit."""
        await self.filling.fill(indices)
        if not self.shelves.full:
            await self._read_rest(self.filling.missing(indices), keeping=True)
        await self.arrange()
        self.household.tell(self.tenant, self.group.rank)

    async def serve(self, request: _Fetch | _Notice) -> tuple[Any, list[Bytes]]:
        if isinstance(request, _Notice):
            await self._take_notice(request)
            return None, []
        indices, span, key = request
        current_meter.set(self._passes.meter)
        found = await self._get(indices, key)
        self._exchanged += sum(records.nbytes for records in found)
        facts = dict(self.source.layouts), self.gathered_bytes
        if span is None or list(facts[0]) != [span.layout]:
            packed = await copy_soon(sum(x.nbytes for x in found), lambda: [x.packed() for x in found])
            return (packed, *facts), []
        rests, spans = zip(*map(span.cut_from, found), strict=True)
        by_row = dict(zip(np.concatenate([x.rows for x in rests]).tolist(), chain(*spans), strict=True))
        return (list(rests), *facts), [by_row[row] for row in range(len(indices))]

    async def _ask(
        self, owner: int, indices: Indices, rows: Indices, landing: Landing | None, key: Key | None
    ) -> list[Records]:
        post = self.group.post
        assert post is not None
        places = [] if landing is None else [landing.target[row] for row in rows.tolist()]
        request = _Fetch(indices[rows], landing and landing.span, key)
        parts, layouts, gathered_bytes = await post.ask(owner, self.number, request, places)
        self.source.layouts.update(layouts)
        self._others_gathered_bytes = gathered_bytes or self._others_gathered_bytes
        self._exchanged += sum(records.nbytes for records in parts)
        # These came apart from the records, straight into the batch.
        if landing is not None and list(layouts) == [landing.span.layout]:
            self._exchanged += sum(place.nbytes for place in places)
        return [records.at(rows) for records in parts]

    async def _get(
        self, indices: Indices, key: Key | None, landing: Landing | None = None, *, keeping: bool = True
    ) -> list[Records]:
        if self._bar is None and self.tenant.can_gather and self.group.rank == 0 and self.overflows:
            self._bar = background.submit(show_first_pass, self.ownership.units, self._chunks_read)
        if key is None:
            return await self._get_plainly(indices, landing, keeping=keeping)
        found = await self._passes.get(key, indices)
        if len(rows := _absent(len(indices), found)):
            found += [records.at(rows) for records in await self._get_plainly(indices[rows])]
        return found

    @property
    def overflows(self) -> bool:
        return self.shelves.overflowed or self.tenant.expected > self.household.budget.limit

    def _chunks_read(self) -> int:
        return max(self.filling.units_read, self._passes.chunks_read)

    async def _get_plainly(
        self, indices: Indices, landing: Landing | None = None, *, keeping: bool = True
    ) -> list[Records]:
        missing = await self.filling.fill(indices) if keeping else 0
        alike = landing is not None and list(self.source.layouts) == [landing.span.layout]
        found = await self.shelves.get(indices, landing if alike else None)
        rows = _absent(len(indices), found)
        misses = max(missing, len(rows))
        self._hits, self._misses = self._hits + len(indices) - misses, self._misses + misses
        found += [records.at(rows) for records in await self._read_rest(indices[rows], keeping=keeping)]
        if misses:
            await self.arrange()
            self.household.tell(self.tenant, self.group.rank)
        return found

    async def arrange(self) -> None:
        """Decide whether to gather, if there is news that bears on it."""
        state = (self.tenant.samples_measured > 0, self.shelves.overflowed, self.shelves.full)
        if state != self._arranged_for:
            await self.household.arrange()
            self._arranged_for = state

    async def _read_rest(self, indices: Indices, *, keeping: bool) -> list[Records]:
        """Samples that did not fit, or whose chunk cannot be read whole."""
        if not len(indices):
            return []
        records = await self.tenant.read(indices)
        if keeping and not self.shelves.full:
            await self.shelves.keep(indices, records)
        return [records]


class Ticket:
    """Withdraws a key from some caches when it is closed or dropped, on any thread."""

    def __init__(self, key: Key, caches: list[Cache]) -> None:
        self.key = key
        self.close = background.submit(_withdraw_at_last, key, caches).cancel

    def __del__(self) -> None:
        self.close()


async def _withdraw_at_last(key: Key, caches: list[Cache]) -> None:
    try:
        await trio.sleep_forever()
    finally:
        for cache in caches:
            cache.withdraw(key)


def _absent(count: int, found: list[Records]) -> Indices:
    absent = np.ones(count, bool)
    for records in found:
        absent[records.rows] = False
    return np.flatnonzero(absent)
