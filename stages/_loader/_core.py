"""The inside of a `Loader`, and the one owner of its runs, its worker processes and their device.

A run is `looping` while a loop takes its batches, and `waiting` between two epochs, with the next one
prefetched. Whatever ends a run goes through `_stop`.
"""

import time
from collections.abc import AsyncIterator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from copy import deepcopy
from typing import Any, Self

import torch
import trio

from ...pipeline._internal import Run, Wiring, Witness, is_context_manager, plain_nursery
from .._data._columns import Columns
from .._fetching._pace import Pace
from .._transfer import Route
from .._views._view import as_reader
from ._advice import advisor_for
from ._feeds import Feed, PlainFeed, TrioFeed
from ._indexed import IndexedSource
from ._options import Options
from ._schedule import Position
from ._stages import build_stages, pool_for
from ._streams import StreamSource, is_stream

_CLOSED = "the loader was closed during this loop. Finish the loop first, or begin a new one."
_MOVED = "load_state_dict moved the loader during this loop. Begin a new loop, which goes on from the state."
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
        self._holds_pool = False
        self.options, self.ranks, self.seed = options, options.ranks, options.seed
        self.order, self.drop_last = options.order, options.drop_last
        self.reader = reader if is_stream(reader) else as_reader(reader)
        # A user's stage has its workers, retries and timeout per batch, and skipping is per batch too.
        grouping = not (options.stages or options.workers.inline or options.skip_bad)
        self._pace = pace = Pace(grouping=grouping, memory=options.memory)
        self._pool = pool = pool_for(self.reader, options)
        self.source = (
            StreamSource(reader, options)
            if is_stream(reader)
            else IndexedSource(self.reader, options, pace, pool)
        )
        #: The batches in an epoch are None for a stream.
        self.cursor, self.steps = self.source.cursor, self.source.steps
        self.wiring = Wiring(
            self.source.name,
            build_stages(self.source, options, pace, pool),
            memory=options.memory,
            advisor=advisor_for(self.source, options),
            lockstep=options.workers.inline,
        )

    def deliveries(self, device: torch.device | None, *, bare: bool = False) -> Generator[Any, None, None]:
        """One epoch, or the rest of one, for `device` unless the loader has its own.

        With `bare` it gives the batches themselves, and so need not wait to know that a stream's is its last.
        """
        with self._keeping_pool():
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
                elif last and self.steps is not None and not self.options.workers.inline and feed.usable:
                    feed.park()
                    self._keep_waiting(feed)
                else:
                    self._stop([feed])

    @property
    def next_is_ready(self) -> bool:
        """Whether the loop over `deliveries` would get its next batch without waiting."""
        return self._looping is not None and self._looping.ready

    def peek(self) -> Any:
        start = self.cursor.next_start
        with self._keeping_pool():
            if isinstance(self.source, StreamSource):
                # A stream's samples cannot be drawn again, so its run waits for the next loop.
                self._keep_waiting(feed := self._feed_at(start, None))
                return deepcopy(feed.peek())
            route = self._route(None)
            run = Run(self.wiring, [self.source.schedule.parcel(start, 1)], time.perf_counter, route)
            self._feeds.add(feed := PlainFeed(run, route, start, self.steps, self._pace))
            try:
                return feed.peek()
            finally:
                self._stop([feed])

    @asynccontextmanager
    async def open(self) -> AsyncIterator["TrioEpochs"]:
        if self._waiting is not None:
            await trio.to_thread.run_sync(self.rest)
        async with self._pool.held() if self._pool else nullcontext(), plain_nursery() as nursery:
            epochs = TrioEpochs(self, nursery)
            try:
                yield epochs
            finally:
                epochs.cancel()
            await epochs.stop()

    def load(self, state: Mapping[str, Any]) -> None:
        self.cursor.load(state)
        # What a peek drew of a stream that cannot go back must not be lost.
        self._stop(self._feeds - {None if self.source.rewinds else self._waiting}, _MOVED)

    def move(self, state: Mapping[str, Any]) -> None:
        """`load` for the trainer. A loop of the user's own over the same loader goes on, as an older one."""
        self.cursor.load(state)
        if self.source.rewinds:
            self.rest()

    def rest(self) -> None:
        """Leave nothing prefetching for a later loop. Worker processes stay, since they are slow to start."""
        self._keep_waiting(None)

    def close(self) -> None:
        try:
            self._stop(self._feeds.copy(), _CLOSED)
        finally:
            self._let_pool_go(wait=True)

    def __del__(self) -> None:
        for feed in self._feeds.copy():
            feed.abandon()
        self._let_pool_go(wait=False)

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
        route = self._route(device)
        parts = (
            self.wiring.new_run(self.source.parcels(start), clock, route),
            route,
            start,
            self.steps,
            self._pace,
        )
        self._feeds.add(feed := PlainFeed(*parts) if nursery is None else TrioFeed(*parts, nursery))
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
        right = feed is not None and feed.position == start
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

    @contextmanager
    def _keeping_pool(self) -> Iterator[None]:
        """Keep the workers for later loops. An error lets them go, so that the next has new copies."""
        if self._pool is not None and not self._holds_pool:
            self._pool.acquire()
            self._holds_pool = True
        try:
            yield
        except GeneratorExit:  # a break
            raise
        except BaseException:
            self._let_pool_go(wait=True)
            raise

    def _let_pool_go(self, *, wait: bool) -> None:
        held, self._holds_pool = self._holds_pool, False
        if held and self._pool and (crew := self._pool.release()) and wait:
            crew.end()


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
        if self._feed is not None and self._feed.position == start and self._feed.usable:
            self._feed.run.stopwatch.resume()
            return self._feed
        await self.stop()
        feed: TrioFeed = self._core.new_feed(start, None, self._nursery)
        return feed

    def cancel(self) -> None:
        if self._feed is not None:
            self._feed.cancel()

    async def stop(self) -> None:
        self.cancel()
        feed, self._feed = self._feed, None
        if feed is not None:
            await feed.run.stop()
            feed.run.raise_error_at_stop()
