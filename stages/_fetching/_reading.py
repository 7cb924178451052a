"""The stages that fill parcels: `read` gets what this rank has, and `exchange` what other ranks keep."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from ...pipeline._internal import PATIENCE, Cargo, Haste, Knob, background, gather, give_up_on, size_of
from ...store._internal import READ_SINGLY, Cache, Key, Landing, Lease, Records, copy_soon
from .._data._columns import Indices
from .._data._parcel import Parcel
from .._data._reader import Reader
from .._data._rows import Rows, is_read_by_batch
from .._views._view import Plan, leaves, plan_reads
from ._fetcher import Fetches, attached
from ._pace import Pace
from ._packing import landing_for, unpack
from ._persistence import ONCE, Persistence
from ._workers import Workers


@dataclass
class _Partial:
    """This rank's part of the rows that were asked of a cache."""

    cache: Cache
    indices: Indices
    parts: list[Records]
    key: Key | None
    landing: Landing | None

    async def complete(self) -> Rows:
        cache, parts = self.cache, self.parts
        landing = landing_for(cache.source.layouts, len(self.indices)) if cache.exchanges else self.landing
        if cache.exchanges:
            parts = parts + await background.call(cache.fetch_others, self.indices, landing, self.key)
        layouts = dict(cache.source.layouts)
        if any(layout.has_objects for layout in layouts.values()):
            return await trio.to_thread.run_sync(unpack, parts, layouts, landing)
        return await copy_soon(sum(part.nbytes for part in parts), unpack, parts, layouts, landing)


_Answer = Rows | _Partial
_Fetch = Callable[[list[Indices], Key | None], Awaitable[Sequence[_Answer]]]


@dataclass
class Gathering(Cargo):
    """A parcel whose rows have been read, as far as this rank has them."""

    parcel: Parcel
    #: One for each of the parcel's parts, or for the whole.
    plans: list[Plan]
    #: One for each read of each plan, in turn.
    answers: list[_Answer]
    seconds: float
    pace: Pace

    async def complete(self) -> Parcel:
        partials = [answer.complete for answer in self.answers if isinstance(answer, _Partial)]
        completed = iter(await gather(partials) if partials else ())
        rows = (answer if isinstance(answer, Rows) else next(completed) for answer in self.answers)
        for part, plan in zip(self.parcel.parts or [self.parcel], self.plans, strict=True):
            part.columns, part.form = plan.assemble(rows)
        self.parcel.ticket = None
        self.pace.observe("read", len(self.parcel.global_sizes), self.seconds, self.parcel.measure()[1])
        return self.parcel

    def measure(self) -> tuple[int, int]:
        sizes = (
            size_of(answer.columns) if isinstance(answer, Rows) else sum(part.nbytes for part in answer.parts)
            for answer in self.answers
        )
        return len(self.parcel.indices), sum(sizes)

    def describe(self) -> str:
        return self.parcel.describe()


@asynccontextmanager
async def reading(
    reader: Any,
    leases: Mapping[int, Lease],
    workers: Workers,
    pace: Pace,
    persistence: Persistence = ONCE,
    *,
    unfinished: bool = False,
) -> AsyncIterator[Callable[[Parcel], Awaitable[Any]]]:
    """Hold the reader open for one run, and yield the read stage's work.

    That fills a parcel, or with `unfinished` gives a `Gathering` for the exchange stage to complete.
    """
    fetches: dict[int, _Fetch] = {}
    # A user's `read` may pad to the longest row of its call, so its calls must not depend on the parcels.
    by_batch = any(is_read_by_batch(leaf) and id(leaf) not in leases for leaf in leaves(reader))
    # Such a parcel is many calls, which queue behind those of the parcels before it.
    queues = any(not isinstance(leaf, Reader) and id(leaf) not in leases for leaf in leaves(reader))
    under_way = 0

    async def read(parcel: Parcel) -> Parcel | Gathering:
        nonlocal under_way
        under_way += 1
        started, sharing = time.perf_counter(), under_way if queues else 1
        try:
            plans = [plan_reads(reader, part.indices) for part in parcel.to_read(by_batch=by_batch)]
            reads = [read for plan in plans for read in plan.reads]
            answers = await _answer(reads, fetches, parcel.ticket and parcel.ticket.key)
        finally:
            under_way -= 1
        gathering = Gathering(parcel, plans, answers, (time.perf_counter() - started) / sharing, pace)
        return gathering if unfinished else await gathering.complete()

    async with AsyncExitStack() as stack:
        for leaf in leaves(reader):
            if (lease := leases.get(id(leaf))) is None:
                fetcher = await stack.enter_async_context(attached(leaf))
                fetches[id(leaf)] = partial(_from_reader, fetcher, workers.knob(leaf), persistence)
            else:
                await stack.enter_async_context(background.holding(partial(_in_use, lease.cache, leaf)))
                fetches[id(leaf)] = partial(_from_cache, lease.cache)
        yield read


async def _answer(
    reads: list[tuple[Any, Indices]], fetches: Mapping[int, _Fetch], key: Key | None
) -> list[_Answer]:
    """The answers in the order of `reads`, by one fetch from each leaf."""
    asked: defaultdict[int, list[Indices]] = defaultdict(list)
    for leaf, indices in reads:
        asked[id(leaf)].append(indices)
    fetched = await gather([partial(fetches[leaf], calls, key) for leaf, calls in asked.items()])
    answers = dict(zip(asked, map(iter, fetched), strict=True))
    return [next(answers[id(leaf)]) for leaf, _ in reads]


async def _from_reader(
    fetcher: Fetches, knob: Knob, persistence: Persistence, calls: list[Indices], key: Key | None
) -> list[Rows]:
    return await fetcher.fetch(calls, knob, persistence)


async def _from_cache(cache: Cache, calls: list[Indices], key: Key | None) -> list[_Partial]:
    async def fetch(indices: Indices) -> _Partial:
        from_disk = cache.shelves.used[1] and not cache.exchanges
        landing = landing_for(cache.source.layouts, len(indices), READ_SINGLY) if from_disk else None
        parts = await background.call(cache.fetch_own, indices, key, landing)
        return _Partial(cache, indices, parts, key, landing)

    return await gather([partial(fetch, indices) for indices in calls])


@asynccontextmanager
async def _in_use(cache: Cache, leaf: Any) -> AsyncIterator[None]:
    haste = Haste()
    async with cache.source.held_open():
        try:
            async with cache.in_use():
                yield
        finally:
            # Reads that this run began are kept, and the reader is left only after them.
            with trio.move_on_after(haste.patience(PATIENCE), shield=True) as settling:
                await cache.settle()
            if settling.cancelled_caught:
                give_up_on(leaf)
