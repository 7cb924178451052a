"""A loader's first stages, with the user's code on worker processes.

Built-in readers release the GIL and async ones share a loop, so those are read here as ever, and their rows
go to a worker for the transforms. Any other reader is read by the worker that transforms its samples, unless
a store or `skip_bad` has to see them in between.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...pipeline import Stage
from ...pipeline._internal import Meter, OpenedStage, altered, current_meter, gather
from ...store import DataStore
from ...store._internal import Lease
from .._data._batch import Shipment
from .._data._columns import Indices
from .._data._parcel import Convoy, Parcel
from .._data._reader import Reader
from .._data._rows import Rows, reads_async, reads_batches, whole_samples
from .._fetching._stores import ReaderSource
from .._processes._job import Recipe
from .._processes._pool import Pool, on_own_thread
from .._processes._worker import LINES
from .._views._view import leaves
from ._batch_stages import Transforming
from ._indexed import ReaderSupply
from ._streams import StreamSupply, is_stream
from ._supply import Options, Supply

_Work = Callable[[Any], Awaitable[Any]]


def supply_on_processes(reader: Any, options: Options) -> tuple[Supply, Pool] | None:
    """The supply and its pool, unless there is nothing for processes to do."""
    if options.workers.inline:
        raise ValueError(
            f"workers=0 runs everything on the loop's own thread, so processes={options.processes} could not "
            "be used. Leave out one of them."
        )
    # This checks the transforms, and lists them if they come from an iterator.
    options = replace(options, transforms=options.transforming().batching.transforms)
    stream, pool = is_stream(reader), Pool(options.processes)
    read_leaves = [] if stream else _leaves_for_workers(reader, isinstance(options.store, DataStore))
    known = reader if read_leaves else None
    pool.recipe = Recipe(
        known, list(options.transforms), options.collate_fn, options.seed, read_leaves, options.persistence
    )
    transforms = bool(options.transforms or options.collate_fn)
    if not (read_leaves or transforms):
        return None
    supply = StreamSupply(reader, options) if stream else _PoolSupply(reader, options, pool)
    if isinstance(supply, _PoolSupply) and supply.reads_whole and not options.skip_bad:
        supply.stages = supply.in_one_trip()
    elif transforms:
        remote = _RemoteTransform(pool, supply.transform)
        supply.stages = [remote.stage(x) if x.name == "transform" else x for x in supply.stages]
    return supply, pool


def _leaves_for_workers(reader: Any, stored: bool) -> list[int]:
    found = leaves(reader)
    waiting = [leaf for leaf in found if _needs_a_loop(leaf)]
    own = [place for place, x in enumerate(found) if not (isinstance(x, Reader) or _needs_a_loop(x))]
    if stored or not own:
        return own
    if waiting:
        raise ValueError(
            f"{type(waiting[0]).__name__} is async and must be read in this process, but it is joined with "
            f"{type(found[own[0]]).__name__}, which would be read in worker processes. Pass "
            "store=DataStore(), which reads each by itself, or leave out processes=."
        )
    return list(range(len(found)))


def _needs_a_loop(leaf: Any) -> bool:
    return reads_async(leaf) or isinstance(leaf, AbstractAsyncContextManager)


def _stage(pool: Pool, name: str, opener: Callable[[], AbstractAsyncContextManager[_Work]]) -> Stage:
    return altered(OpenedStage(opener, name, LINES * pool.count), _starts_singly=True)


@asynccontextmanager
async def _holding(pool: Pool, work: _Work) -> AsyncIterator[_Work]:
    async with pool.held():
        yield work


class _PoolSupply(ReaderSupply):
    def __init__(self, reader: Any, options: Options, pool: Pool) -> None:
        self._pool = pool
        #: Whether workers read whole samples, as against single leaves for a store, or nothing.
        self.reads_whole = bool(pool.recipe.read_leaves) and not isinstance(options.store, DataStore)
        self._seconds = self._transform_seconds = 0.0
        automatic = self.reads_whole and isinstance(options.store, str) and options.store == "auto"
        super().__init__(reader, replace(options, store=None) if automatic else options)
        if self.reads_whole and isinstance(read := self.stages[0], OpenedStage):
            self.stages[0] = _stage(pool, "read", read.open)

    def in_one_trip(self) -> list[Stage]:
        opener = partial(_holding, self._pool, self._read_and_transform)
        return [_stage(self._pool, "read", opener), Stage(_pass_on, name="transform", capacity=0)]

    async def _read_and_transform(self, parcel: Parcel) -> Shipment:
        reply = await self._pool.ask(parcel.describe(), "read_and_transform", parcel, self.transform.defers)
        shipment: Shipment = reply.value[0]
        for stage in ("read", "transform"):
            self._options.pace.observe(stage, len(shipment.deliveries), reply.seconds, shipment.measure()[1])
        self._seconds += reply.seconds
        self._transform_seconds += reply.value[1]
        if (meter := current_meter.get()) is not None:
            meter.note(transform_share=self._transform_seconds / self._seconds)
        return shipment

    async def _read(self, parcel: Parcel) -> Convoy:
        convoy: Convoy = (await self._pool.ask(parcel.describe(), "read", parcel)).value
        return convoy

    @asynccontextmanager
    async def _reading(self, leases: Mapping[int, Lease], unfinished: bool) -> AsyncIterator[_Work]:
        async with self._pool.held():
            if self.reads_whole:
                yield self._read
            else:
                async with super()._reading(leases, unfinished) as read:
                    yield read

    def _make_source(self, *args: Any) -> ReaderSource:
        place = next(place for place, leaf in enumerate(leaves(self._reader)) if leaf is args[0])
        if place not in self._pool.recipe.read_leaves:
            return ReaderSource(*args)
        return _PoolSource(self._pool, place, *args)


async def _pass_on(shipment: Shipment) -> Shipment:
    return shipment


class _PoolSource(ReaderSource):
    """A reader that a store reads through worker processes."""

    def __init__(self, pool: Pool, place: int, *args: Any) -> None:
        super().__init__(*args)
        self._pool, self._place = pool, place

    @asynccontextmanager
    async def held_open(self) -> AsyncIterator[Any]:
        async with self._pool.held():
            yield self

    async def fetch(self, calls: list[Indices], *manner: object) -> list[Rows]:
        return [await self._spread(indices) for indices in calls]

    async def _spread(self, indices: Indices) -> Rows:
        if reads_batches(self._reader):
            return await self._fetch(indices)
        shares = np.array_split(indices, min(len(indices), self._pool.count))
        answers = await gather([partial(self._fetch, share) for share in shares])
        return whole_samples([sample for rows in answers for sample in rows.columns["samples"]])

    async def _fetch(self, indices: Indices) -> Rows:
        about = f"{len(indices):,} samples for the store, the first of which is {indices[0]}"
        rows: Rows = (await self._pool.ask(about, "fetch", self._place, indices)).value
        return rows


class _RemoteTransform:
    """Makes `transform` send its parcels to the workers."""

    def __init__(self, pool: Pool, transform: Transforming) -> None:
        self._pool, self._transform = pool, transform
        self._meter: Meter | None = None
        transform.elsewhere = self._call

    def stage(self, on_threads: Stage) -> Stage:
        return _stage(self._pool, "transform", partial(self._opened, on_threads))

    def _call(self, convoy: Convoy, defer: bool) -> tuple[Shipment, float]:
        # A stream's convoy has more to it, which stays here.
        bare = Convoy(convoy.whole, convoy.parts)
        reply = self._pool.call(self._meter, convoy.describe(), "transform", bare, defer)
        return reply.value, reply.seconds

    @asynccontextmanager
    async def _opened(self, on_threads: Stage) -> AsyncIterator[_Work]:
        self._meter = current_meter.get()
        async with self._pool.held():
            if isinstance(on_threads, OpenedStage):  # skip_bad, which calls the transform itself
                async with on_threads.open() as work:
                    yield work
            else:
                yield partial(on_own_thread, self._transform)
