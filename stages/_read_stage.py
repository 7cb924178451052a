"""The stages that fill parcels: `read` gets what this rank has, and `exchange` what other ranks keep."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from ..pipeline import Stage
from ..pipeline import _background as background
from ..pipeline._cargo import Cargo, size_of
from ..pipeline._stage import OpenedStage
from ..pipeline._tasks import gather
from ..pipeline._threads import PATIENCE
from ..store._samples._cache import Cache
from ..store._samples._records import Records, copy_soon
from ..store._samples._registry import Lease
from ._columns import Indices
from ._fetcher import attached
from ._pace import Pace
from ._packing import unpack
from ._parcel import Parcel
from ._rows import Rows
from ._view import Plan, leaves, plan_reads
from ._workers import Workers

#: A reply takes tens of milliseconds when its owner is busy computing.
_PARCELS_ASKED_AHEAD = 6


@dataclass
class _Partial:
    """This rank's part of the rows that were asked of a cache."""

    cache: Cache
    indices: Indices
    parts: list[Records]

    async def complete(self) -> Rows:
        cache, parts = self.cache, self.parts
        if cache.exchanges:
            parts = parts + await background.call(cache.fetch_others, self.indices)
        layouts = dict(cache.source.layouts)
        if any(layout.has_objects for layout in layouts.values()):
            return await trio.to_thread.run_sync(unpack, parts, layouts)
        return await copy_soon(sum(part.nbytes for part in parts), unpack, parts, layouts)


@dataclass
class Gathering(Cargo):
    """A parcel whose rows have been read, as far as this rank has them."""

    parcel: Parcel
    plan: Plan
    answers: list[Rows | _Partial]
    seconds: float
    pace: Pace

    async def complete(self) -> Parcel:
        parcel = self.parcel
        partials = [answer.complete for answer in self.answers if isinstance(answer, _Partial)]
        completed = iter(await gather(partials) if partials else ())
        rows = [answer if isinstance(answer, Rows) else next(completed) for answer in self.answers]
        parcel.columns, parcel.form = self.plan.assemble(iter(rows))
        self.pace.observe("read", len(parcel.global_sizes), self.seconds, parcel.measure()[1])
        return parcel

    def measure(self) -> tuple[int, int]:
        sizes = (
            size_of(answer.columns) if isinstance(answer, Rows) else sum(part.nbytes for part in answer.parts)
            for answer in self.answers
        )
        return len(self.parcel.indices), sum(sizes)

    def describe(self) -> str:
        return self.parcel.describe()


def read_stages(
    reader: Any, leases: Mapping[int, Lease], workers: Workers, pace: Pace, share: int
) -> list[Stage]:
    parcels = max(workers.parcels(leaf, share) for leaf in leaves(reader))
    read = OpenedStage(partial(_reading, reader, leases, workers, pace), "read", parcels)
    exchange = Stage(Gathering.complete, name="exchange", workers=_PARCELS_ASKED_AHEAD, capacity=0)
    return [read, exchange] if _needs_exchange(leases) else [read]


def _needs_exchange(leases: Mapping[int, Lease]) -> bool:
    return any(lease.cache.exchanges for lease in leases.values())


@asynccontextmanager
async def _reading(
    reader: Any, leases: Mapping[int, Lease], workers: Workers, pace: Pace
) -> AsyncIterator[Callable[[Parcel], Awaitable[Parcel | Gathering]]]:
    """Hold the reader open for one run, and yield the read stage's work."""
    fetch: dict[int, Callable[[Indices], Awaitable[Rows | _Partial]]] = {}

    async def read(parcel: Parcel) -> Parcel | Gathering:
        started = time.perf_counter()
        plan = plan_reads(reader, parcel.indices)
        answers = await gather([partial(fetch[id(leaf)], indices) for leaf, indices in plan.reads])
        gathering = Gathering(parcel, plan, answers, time.perf_counter() - started, pace)
        return gathering if _needs_exchange(leases) else await gathering.complete()

    async with AsyncExitStack() as stack:
        for leaf in leaves(reader):
            if (lease := leases.get(id(leaf))) is None:
                fetch[id(leaf)] = (await stack.enter_async_context(attached(leaf, workers.calls(leaf)))).fetch
            else:
                await stack.enter_async_context(background.holding(partial(_in_use, lease.cache)))
                fetch[id(leaf)] = partial(_from_cache, lease.cache)
        yield read


async def _from_cache(cache: Cache, indices: Indices) -> _Partial:
    return _Partial(cache, indices, await background.call(cache.fetch_own, indices))


@asynccontextmanager
async def _in_use(cache: Cache) -> AsyncIterator[None]:
    async with cache.source.held_open():
        try:
            yield
        finally:
            # Reads that this run began are kept, and the reader is left only after them.
            with trio.move_on_after(PATIENCE, shield=True):
                await cache.filling.settle()
