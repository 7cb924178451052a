"""Running pipelines that hand out batches one at a time, and outlive an epoch to prefetch the next."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

import trio

from ...pipeline._internal import Handoff, Run
from .._data._batch import Delivery
from .._fetching._pace import Pace
from .._transfer import Route
from ._cursor import Cursor
from ._schedule import Position


class Feed:
    """`take` gives None at a stream's end. An epoch of a known length ends with a batch marked `last`."""

    def __init__(self, run: Run, route: Route, start: Position, steps: int | None, pace: Pace) -> None:
        self.run, self.route = run, route
        #: The position of the batch that comes next.
        self.position = start
        self._steps = steps
        self._pace = pace
        self._arrived: deque[Delivery] = deque()

    def _hand_out(self, *, last: bool = False) -> Delivery | None:
        if last or not self._arrived:
            self.position = Position(self.position.epoch + 1, 0)
        else:
            self.position = self.position.next(self._steps)
        if not self._arrived:
            return None
        delivery = self._arrived.popleft()
        delivery.last = self.position.step == 0
        self.run.compute.count(delivery.size, delivery.nbytes)
        self._pace.consumed += 1
        self.route.hand_over(delivery)
        return delivery


class PlainFeed(Feed):
    """For a `for` loop: the stages run on the background loop."""

    def __init__(self, run: Run, route: Route, start: Position, steps: int | None, pace: Pace) -> None:
        super().__init__(run, route, start, steps, pace)
        self.handoff = Handoff(run)

    def take(self, *, mark_last: bool) -> Delivery | None:
        """To mark a stream's last batch, each batch must wait for the one after it."""
        looking_ahead = mark_last and self._steps is None
        self._wait_for(1 + looking_ahead)
        return self._hand_out(last=looking_ahead and len(self._arrived) == 1)

    @property
    def ready(self) -> bool:
        """Whether `take` would not wait, even to mark a stream's last batch."""
        return len(self._arrived) + self.handoff.ready > (self._steps is None)

    def peek(self) -> Delivery | None:
        self._wait_for(1)
        if not self._arrived:
            return None
        self.route.hand_over(self._arrived[0])
        return self._arrived[0]

    def _wait_for(self, count: int) -> None:
        while len(self._arrived) < count and (shipment := next(self.handoff, None)) is not None:
            self._arrived.extend(shipment.deliveries)

    def __del__(self) -> None:
        self.handoff.cancel()


class TrioFeed(Feed):
    """For an `async for` loop: the stages run on the caller's own loop."""

    async def take(self) -> Delivery | None:
        if self._arrived:
            await trio.lowlevel.checkpoint()
        else:
            with suppress(StopAsyncIteration):
                self._arrived.extend((await self.run.receive()).deliveries)
        return self._hand_out()


class TrioEpochs:
    """What `Loader.open` gives. Each `async for` over it is an epoch."""

    def __init__(
        self, cursor: Cursor, new_feed: Callable[[Position], TrioFeed], nursery: trio.Nursery
    ) -> None:
        self._cursor = cursor
        self._new_feed = new_feed
        self._nursery = nursery
        self._feed: TrioFeed | None = None
        self._loop: object | None = None
        self._ended = False

    def __aiter__(self) -> "TrioEpochs":
        self._loop, self._ended = None, False
        return self

    async def __anext__(self) -> object:
        if self._ended:
            if self._feed is not None:
                self._feed.run.stopwatch.pause()
            raise StopAsyncIteration
        if self._loop is None or self._feed is None:
            loop = object()
            self._feed = await self._feed_at(self._cursor.begin(loop))
            self._loop = loop
        try:
            delivery = await self._feed.take()
            self._cursor.advance(self._loop, self._feed.position, delivery)
        except Exception:
            self._ended = True
            raise
        self._ended = delivery is None or delivery.last
        if delivery is None:
            raise StopAsyncIteration
        return delivery.batch

    async def _feed_at(self, start: Position) -> TrioFeed:
        if self._feed is not None and self._feed.position == start and not self._feed.run.finished:
            self._feed.run.stopwatch.resume()
            return self._feed
        await self.stop()
        feed = self._new_feed(start)
        self._nursery.start_soon(feed.run.supervise)
        return feed

    async def stop(self) -> None:
        feed, self._feed = self._feed, None
        if feed is not None:
            await feed.run.stop()
            feed.run.raise_error_at_stop()
