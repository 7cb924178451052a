"""A run with the batches that have come out of it, which it hands out one at a time."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from typing import Any

import trio

from ...pipeline._internal import Handoff, InPlace, Run
from .._data._batch import Delivery
from .._fetching._pace import Pace
from .._transfer import Route
from ._schedule import Position, Schedule

#: A run keeps its reader alive. If that refers to the loader, the garbage collector cannot tell that the
#: loader has been dropped. So only this many runs may wait between two epochs.
MOST_PARKED = 16

# Reentrant, since a finalizer may end a loop at any moment.
_lock = threading.RLock()
#: The longest waiting first.
_parked: weakref.WeakKeyDictionary["PlainFeed", None] = weakref.WeakKeyDictionary()


class Feed(ABC):
    """`take` gives None at a stream's end. An epoch of a known length ends with a batch marked `last`."""

    def __init__(
        self, run: Run, route: Route, start: Position, schedule: Schedule | None, pace: Pace
    ) -> None:
        self.run, self.route = run, route
        #: The position of the batch that comes next.
        self.position = start
        self.schedule, self._pace = schedule, pace
        self._arrived: deque[Delivery] = deque()
        self._why_cancelled: str | None = None

    @property
    def spent(self) -> bool:
        """Whether it has been cancelled, and has ended."""
        return self._why_cancelled is not None and self.run.finished

    def cancel(self, why: str = "this loop has ended") -> None:
        """Stop the run without waiting, on any thread. `take` then raises `why`."""
        self._why_cancelled = self._why_cancelled or why
        self._arrived = deque()
        self._cancel_run()

    def abandon(self) -> None:
        """`cancel`, with no `join` to come."""
        self.cancel()

    @abstractmethod
    def _cancel_run(self) -> None: ...

    @abstractmethod
    def join(self) -> None:
        """Wait for a cancelled run to end, if this thread can, and raise what a stage raised on leaving."""

    def _refuse_if_cancelled(self) -> None:
        if self._why_cancelled is not None:
            raise RuntimeError(self._why_cancelled)

    def _hand_out(self, *, last: bool = False) -> Delivery | None:
        arrived = self._arrived
        self._refuse_if_cancelled()
        if last or not arrived:
            self.position = Position(self.position.epoch + 1, 0)
        elif self.schedule is None:
            self.position = Position(self.position.epoch, self.position.step + 1)
        else:
            self.position = self.schedule.after(self.position)
        if not arrived:
            return None
        delivery = arrived.popleft()
        delivery.last = self.position.step == 0
        self.route.hand_over(delivery)
        self.run.compute.count(delivery.size, delivery.nbytes)
        self._pace.consumed += 1
        return delivery


class PlainFeed(Feed):
    """For a `for` loop: the stages run on the background loop, unless they are run `in_place`."""

    def __init__(
        self,
        run: Run,
        route: Route,
        start: Position,
        schedule: Schedule | None,
        pace: Pace,
        in_place: InPlace | None = None,
    ) -> None:
        super().__init__(run, route, start, schedule, pace)
        self._handoff = in_place or Handoff(run)

    @property
    def usable(self) -> bool:
        # A stream's run may have reached its end, with batches still waiting here.
        return self._why_cancelled is None and (
            self._handoff.alive or (self.schedule is None and self.run.finished)
        )

    @property
    def ready(self) -> bool:
        """Whether `take` would not wait, even to mark a stream's last batch."""
        return len(self._arrived) + self._handoff.ready > (self.schedule is None)

    def take(self, *, mark_last: bool) -> Delivery | None:
        """To mark a stream's last batch, each batch must wait for the one after it."""
        looking_ahead = mark_last and self.schedule is None
        self._wait_for(1 + looking_ahead)
        return self._hand_out(last=looking_ahead and len(self._arrived) == 1)

    def peek(self) -> Any:
        try:
            self._wait_for(1)
            self._refuse_if_cancelled()
            if not self._arrived:
                raise ValueError("the stream has no more samples, so there is no batch to show")
        except BaseException:
            self.cancel()
            raise
        self.route.hand_over(self._arrived[0])
        return self._arrived[0].batch

    def _wait_for(self, count: int) -> None:
        while len(self._arrived) < count and not self._why_cancelled and (more := next(self._handoff, None)):
            self._arrived.extend(more)

    def park(self) -> None:
        """Let it wait for the next epoch. Its batches must be ones that can be made again."""
        self.run.stopwatch.pause()
        with _lock:
            _parked[self] = None
            waiting = [feed for reference in _parked.keyrefs() if (feed := reference()) and feed.usable]
            for oldest in waiting[:-MOST_PARKED]:
                oldest.cancel()

    def unpark(self) -> bool:
        """Take it back, unless it has been stopped meanwhile."""
        with _lock:
            _parked.pop(self, None)
            if usable := self.usable:
                self.run.stopwatch.resume()
                self._handoff.open_gate()
        return usable

    def abandon(self) -> None:
        self._handoff.abandon()
        self.cancel()

    def _cancel_run(self) -> None:
        self._handoff.cancel()

    def join(self) -> None:
        self._handoff.close()


class TrioFeed(Feed):
    """For an `async for` loop: the stages run in `nursery`, on the caller's own loop."""

    def __init__(
        self,
        run: Run,
        route: Route,
        start: Position,
        schedule: Schedule | None,
        pace: Pace,
        nursery: trio.Nursery,
    ) -> None:
        super().__init__(run, route, start, schedule, pace)
        self._token = trio.lowlevel.current_trio_token()
        nursery.start_soon(run.supervise)

    @property
    def usable(self) -> bool:
        return self._why_cancelled is None and not self.run.finished

    async def take(self) -> Delivery | None:
        if self._arrived or self._why_cancelled:
            await trio.lowlevel.checkpoint()
        else:
            with suppress(StopAsyncIteration):
                self._arrived.extend(await self.run.receive())
        return self._hand_out()

    def _cancel_run(self) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self.run.stop_soon)

    def join(self) -> None:
        """The caller may be on the run's own loop, so the block of `open` does the waiting."""
