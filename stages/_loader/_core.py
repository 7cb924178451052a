"""The inside of a `Loader`, and the one owner of its runs, with their workers and their device.

A run is `looping` while a loop takes its batches, and `waiting` between two epochs, where it may prefetch
the next. Whatever ends a run goes through `_stop`.
"""

import os
import time
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from copy import deepcopy
from typing import Any, Self

import torch
import trio

from ...pipeline._internal import InPlace, Run, Wiring, Witness, is_context_manager, plain_nursery
from ...store import DataStore
from ...store._internal import let_go
from .._data._columns import Columns, Indices
from .._fetching._pace import Pace
from .._transfer import Route
from .._views._view import as_reader
from ._advice import advisor_for
from ._feeds import Feed, PlainFeed, TrioFeed
from ._indexed import IndexedSource
from ._options import Options
from ._placement import pool_for
from ._schedule import Position
from ._stages import build_stages, plain_works
from ._streams import StreamSource, is_stream

_CLOSED = "the loader was closed during this loop. Finish the loop first, or begin a new one."
_MOVED = "seek or load_state_dict moved the loader during this loop. Begin a new one, which goes on there."
_OVERTAKEN = (
    "another loop or a peek has taken over this stream, so this loop would miss samples. Peek before the "
    "loop, and give loops that overlap a stream each."
)


class Core:
    """All the loader's ranks make one together."""

    def __init__(self, reader: Any, options: Options) -> None:
        #: Every run that may not have ended.
        self._feeds: set[Feed] = set()
        #: The run of the newest plain loop, and the one that waits for the next.
        self._looping: PlainFeed | None = None
        self._waiting: PlainFeed | None = None
        self._process, self._has_run = os.getpid(), False
        self.options, self.ranks, self.seed = options, options.ranks, options.seed
        self.order, self.drop_last = options.order, options.drop_last
        self.reader = reader if is_stream(reader) else as_reader(reader)
        # A user's stage has its workers, retries and timeout per batch, and skipping is per batch too.
        grouping = not (options.stages or options.workers.inline or options.skip_bad)
        pool = pool_for(reader, self.reader, options)
        self._pace = pace = Pace(grouping=grouping, memory=options.memory, on_workers=pool is not None)
        self.source = (
            StreamSource(reader, options)
            if is_stream(reader)
            else IndexedSource(self.reader, options, pace, pool)
        )
        self.cursor = self.source.cursor
        #: Whether a run serves the next epoch too. Workers are forked for each, to see what has changed.
        self.runs_last = not (is_stream(reader) or pool or options.workers.inline)
        self.wiring = Wiring(
            self.source.name,
            build_stages(self.source, options, pace, pool),
            memory=options.memory,
            advisor=advisor_for(self.source, options),
            lockstep=options.workers.inline,
            on_demand=isinstance(self.source, StreamSource) and self.source.on_demand,
        )

    @property
    def steps(self) -> int | None:
        """The batches in an epoch. None for a stream."""
        self.refresh()
        return self.cursor.schedule.steps if self.cursor.schedule else None

    @property
    def steps_now(self) -> int | None:
        """Those of the next loop's epoch, which are others if the batch size has changed within it."""
        self.refresh()
        return self.cursor.schedule.steps_in(self.cursor.next_start.epoch) if self.cursor.schedule else None

    def indices_at(self, position: Position) -> Indices:
        self.refresh()
        if self.cursor.schedule is None:
            raise TypeError("a stream's samples have no indices, and are known only by reading them")
        return self.cursor.schedule.indices(*position)

    def refresh(self) -> None:
        if self.ranks.size > 1 and self._process != os.getpid():
            raise RuntimeError(
                "this loader belongs to a rank, and a process forked from it cannot talk to the other "
                "ranks. Make a new loader in the child."
            )
        if isinstance(self.source, IndexedSource) and self.source.follow_length():
            self.rest()

    def fill_ranks(self) -> None:
        """For other trainers: join a last batch with fewer samples than ranks to the one before."""
        self.refresh()
        if isinstance(self.source, IndexedSource) and self.source.fill_ranks():
            self.rest()

    def deliveries(self, device: torch.device | None, *, bare: bool = False) -> Generator[Any, None, None]:
        """One epoch, or the rest of one, for `device` unless the loader has its own.

        With `bare` it gives the batches themselves, and so need not wait to know that a stream's is its last.
        """
        self.refresh()
        if self.cursor.skips_loop():
            return
        feed = self._looping = self._feed_at(self.cursor.next_start, device)
        loop, witness, last = self.cursor.begin(), Witness(), False
        try:
            while not last:
                delivery = feed.take(mark_last=not bare)
                self.cursor.advance(loop, feed.position, delivery)
                if delivery is None:
                    return
                last = delivery.last
                yield delivery.batch if bare else delivery
        finally:
            if self._looping is feed:
                self._looping = None
            if witness.collected:
                feed.abandon()
            elif last and self.runs_last and feed.usable:
                feed.park()
                self._keep_waiting(feed)
            else:
                self._stop([feed])

    @property
    def next_is_ready(self) -> bool:
        """Whether the loop over `deliveries` would get its next batch without waiting."""
        return self._looping is not None and self._looping.ready

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leave this time out of the statistics of the loop under way, like that between two epochs."""
        if (feed := self._looping) is None or not feed.run.stopwatch.running:
            yield
            return
        feed.run.stopwatch.pause()
        try:
            yield
        finally:
            if not feed.run.finished:
                feed.run.stopwatch.resume()

    def peek(self) -> Any:
        self.refresh()
        start = self.cursor.next_start
        if isinstance(self.source, StreamSource):
            # A stream's samples cannot be drawn again, so its run waits for the next loop.
            self._keep_waiting(feed := self._feed_at(start, None))
            return deepcopy(feed.peek())
        route = self._route(None)
        run = Run(self.wiring, [self.source.schedule.parcel(start, 1)], time.perf_counter, route)
        self._feeds.add(feed := PlainFeed(run, route, start, self.cursor.schedule, self._pace))
        try:
            return feed.peek()
        finally:
            self._stop([feed])

    @asynccontextmanager
    async def open(self) -> AsyncIterator["TrioEpochs"]:
        if self._waiting is not None:
            await trio.to_thread.run_sync(self.rest)
        async with plain_nursery() as nursery:
            epochs = TrioEpochs(self, nursery)
            try:
                yield epochs
            finally:
                epochs.cancel()
            await epochs.stop()

    def load(self, state: Mapping[str, Any]) -> None:
        self.refresh()
        self.cursor.load(state)
        self._end_loops()

    def seek(self, position: Position) -> None:
        self.refresh()
        self.cursor.seek(position)
        self._end_loops()

    def _end_loops(self) -> None:
        # What a peek drew of a stream that cannot go back must not be lost.
        self._stop(self._feeds - {None if self.source.rewinds else self._waiting}, _MOVED)

    def move(self, state: Mapping[str, Any]) -> None:
        """`load` for the trainer. A loop of the user's own over the same loader goes on, as an older one."""
        self.refresh()
        self.cursor.load(state)
        if self.source.rewinds:
            self.rest()

    def rest(self) -> None:
        """Leave nothing prefetching for a later loop."""
        self._keep_waiting(None)

    def close(self) -> None:
        self._stop(self._feeds.copy(), _CLOSED)

    def retire(self) -> dict[str, Any] | int:
        """Make way for the core of other ranks. Gives where that begins: a state, or a stream's epoch."""
        self.refresh()
        start, store = self.cursor.next_start, self.options.store
        if isinstance(self.source, StreamSource) and (
            start.step or (self._has_run and self.source.exclusive)
        ):
            raise RuntimeError(
                "this loader's stream was read before torch.distributed started or ended, so the ranks that "
                "it has now would repeat or miss samples. Make a new loader, or pass ranks=world().alone."
            )
        self.close()
        if isinstance(self.source, StreamSource):
            return start.epoch
        if isinstance(store, DataStore):
            let_go(store, self.source.leases.values())
        self.source.leases.clear()
        return self.cursor.state_for_copy()

    def __del__(self) -> None:
        for feed in self._feeds.copy():
            feed.abandon()

    def read_singly(self, samples: Sequence[int], seconds: float) -> dict[int, Columns]:
        assert isinstance(self.source, IndexedSource)
        return self.source.read_singly(samples, seconds)

    def new_feed(self, start: Position, device: torch.device | None, nursery: trio.Nursery | None) -> Any:
        """A new run: in `nursery`, or else on the background loop."""
        spent = {feed for feed in self._feeds.copy() if self.source.exclusive or feed.spent}
        if is_stream(self.reader) and is_context_manager(self.reader):
            self._refuse_if_open_in_trio()
        self._stop(spent, _OVERTAKEN)
        clock = time.perf_counter if nursery is None else trio.lowlevel.current_clock().current_time
        route, self._has_run = self._route(device), True
        source, in_place = self.source, None
        if nursery is None and isinstance(source, IndexedSource) and source.needs_no_loop:
            run = self.wiring.new_run((), clock, route)
            in_place = InPlace(run, source.schedule.batches(start), plain_works(source, self.options, route))
        else:
            run = self.wiring.new_run(source.parcels(start), clock, route)
        parts = run, route, start, self.cursor.schedule, self._pace
        self._feeds.add(feed := PlainFeed(*parts, in_place) if nursery is None else TrioFeed(*parts, nursery))
        return feed

    def _refuse_if_open_in_trio(self) -> None:
        if any(isinstance(feed, TrioFeed) and not feed.run.finished for feed in self._feeds.copy()):
            raise RuntimeError(
                "the stream is open on the Trio loop of an `async with open()`, and cannot be entered twice "
                "over. Leave that block first, or loop inside it."
            )

    def _feed_at(self, start: Position, device: torch.device | None) -> PlainFeed:
        """The run that waits, if it has the right batches, or else a new one."""
        feed, wanted = self._waiting, self._route(device).device
        right = feed is not None and feed.position == start and feed.schedule is self.cursor.schedule
        if feed and right and (feed.route.device == wanted or not self.source.rewinds) and feed.unpark():
            self._waiting, feed.route.device = None, wanted
            return feed
        self.rest()
        new: PlainFeed = self.new_feed(start, device, None)
        return new

    def _route(self, fallback: torch.device | None) -> Route:
        device = self.options.device or fallback
        return Route(None if device is None or device.type == "cpu" else device, self.options.memory // 4)

    def _keep_waiting(self, feed: PlainFeed | None) -> None:
        earlier, self._waiting = self._waiting, feed
        self._stop([earlier] if earlier else [])

    def _stop(self, feeds: Iterable[Feed], why: str = _CLOSED) -> None:
        """Stop these runs side by side, and wait for all. Their loops raise `why` if they go on."""
        with ExitStack() as waits:
            for feed in feeds:
                if isinstance(feed, PlainFeed) or feed.spent:  # any other ends only when its Trio loop runs
                    self._feeds.discard(feed)
                if feed is self._waiting:
                    self._waiting = None
                feed.cancel(why)
                waits.callback(feed.join)


class TrioEpochs:
    """What `Loader.open` gives. Each `async for` over it is an epoch."""

    def __init__(self, core: Core, nursery: trio.Nursery) -> None:
        self._core, self._nursery = core, nursery
        self._feed: TrioFeed | None = None
        self._loop: object | None = None
        self._ended = False

    def __aiter__(self) -> Self:
        self._loop, self._ended = None, False
        return self

    async def __anext__(self) -> Any:
        cursor = self._core.cursor
        if self._ended:
            if self._feed is not None:
                self._feed.run.stopwatch.pause()
            raise StopAsyncIteration
        if self._loop is None or self._feed is None:
            self._core.refresh()
            if cursor.skips_loop():
                raise StopAsyncIteration
            self._feed = await self._feed_at(cursor.next_start)
            self._loop = cursor.begin()
        try:
            delivery = await self._feed.take()
            cursor.advance(self._loop, self._feed.position, delivery)
        except Exception:
            self._ended = True
            raise
        self._ended = delivery is None or delivery.last
        if delivery is None:
            raise StopAsyncIteration
        return delivery.batch

    async def _feed_at(self, start: Position) -> TrioFeed:
        feed, core = self._feed, self._core
        right = feed is not None and feed.position == start and feed.schedule is core.cursor.schedule
        if feed and right and core.runs_last and feed.usable:
            feed.run.stopwatch.resume()
            feed.run.open_gate()
            return feed
        await self.stop()
        new: TrioFeed = self._core.new_feed(start, None, self._nursery)
        return new

    def cancel(self) -> None:
        if self._feed is not None:
            self._feed.cancel()

    async def stop(self) -> None:
        self.cancel()
        feed, self._feed = self._feed, None
        if feed is not None:
            await feed.run.stop()
            feed.run.raise_error_at_stop()
