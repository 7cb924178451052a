"""Making many calls to a reader at once, with no task or thread hop for each."""

import asyncio
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import trio

from ...pipeline._internal import (
    PATIENCE,
    Haste,
    Knob,
    Meter,
    Threads,
    current_meter,
    inline_executor,
    loop_clock,
    seconds_at_work,
)
from ._asyncio import Loop, Task, from_afar

#: A thread reports its CPU time to the knob this often. Each of many threads does so less often.
_REPORT, _LONGEST_REPORT = 0.01, 0.2
#: Its stage is charged when it comes back to the loop, so it does after this much CPU time, or time.
_STINT_CPU, _STINT = 0.1, 3.0
#: From this many threads on, one that runs out of calls waits a moment for more. Were they all to come back
#: to the loop, it would fall behind with the next requests, and they would run out again.
_MANY, _LINGER = 16, 0.25


class Request:
    """Calls to be made, one per argument. Each lane takes the next one that nobody has started."""

    def __init__(self, arguments: list[Any]) -> None:
        self._arguments = arguments
        self.results: list[Any] = [None] * len(arguments)
        #: The argument of the first call that raised, and what it raised.
        self.failure: tuple[Any, BaseException] | None = None
        self.todo = deque(enumerate(arguments))
        self.done = trio.Event()
        self.set_done_from_afar = from_afar(self.done.set)
        self.meter, self._executor = current_meter.get(), inline_executor.get()
        self._ended = itertools.count(1)

    def adopt(self) -> None:
        """Let the calling task work for the run that asked: on its account, and on its threads."""
        current_meter.set(self.meter)
        inline_executor.set(self._executor)

    def fail(self, argument: Any, error: BaseException) -> None:
        self.failure = self.failure or (argument, error)
        self.todo.clear()

    def under_way(self) -> list[Any]:
        begun = self._arguments[: len(self._arguments) - len(self.todo)]
        return [argument for argument, result in zip(begun, self.results, strict=False) if result is None]

    def end_call(self) -> bool:
        """Count a call that has ended, on any thread. Whether that settles the request."""
        return next(self._ended) == len(self.results) or self.failure is not None


class Lanes(ABC):
    """Long-lived tasks, as many as `knob` says, that serve requests in the order they came.

    An argument is one index, or an array of them.
    """

    def __init__(self, knob: Knob, nursery: trio.Nursery, clock: Callable[[], float]) -> None:
        self._knob = knob
        self._nursery = nursery
        self._clock = clock
        self._requests: deque[Request] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        #: The lanes that there are, idle ones too.
        self._count = 0
        #: The knob's value when lanes were last added.
        self._limit = 0

    async def serve(self, request: Request) -> None:
        """After a cancellation, the calls under way go on, and keep their lanes until they end."""
        if not request.todo:
            return
        self._requests.append(request)
        self._add(len(request.todo))
        try:
            await request.done.wait()
        finally:
            request.todo.clear()
            # Threads that never come back to the loop would otherwise keep its results alive.
            while self._requests and not self._requests[0].todo:
                self._requests.popleft()

    def _add(self, wanted: int) -> None:
        self._limit = self._knob.value
        woken = len(self._idle.unpark(count=wanted))
        for _ in range(min(wanted - woken, self._limit - self._count)):
            self._count += 1
            self._nursery.start_soon(self._lane)

    async def _lane(self) -> None:
        knob, requests = self._knob, self._requests
        # Starting many threads takes a while, which says nothing of what they bring.
        knob.restart(self._clock())
        while self._count <= knob.value:
            if not requests:
                await self._idle.park()
            elif requests[0].todo:
                await self._work(requests[0])
                if knob.value > self._limit:
                    self._add(sum(len(request.todo) for request in requests))
            else:
                requests.popleft()
        self._count -= 1
        # The lanes that stay may all be asleep.
        if requests:
            self._idle.unpark()

    @abstractmethod
    async def _work(self, request: Request) -> None:
        """Make the next call of `request`, the oldest, and perhaps further ones."""


class TaskLanes(Lanes):
    def __init__(self, call: Callable[[Any], Awaitable[Any]], knob: Knob, nursery: trio.Nursery) -> None:
        super().__init__(knob, nursery, loop_clock())
        self._call = call
        # Beside a virtual clock, a loop is never idle.
        on_loop = knob.bounds and knob.bounds.on_loop and self._clock is time.perf_counter
        self._report_at = 0.0 if on_loop else math.inf
        self._at_work = seconds_at_work() if on_loop else 0.0

    async def _work(self, request: Request) -> None:
        request.adopt()
        knob, todo, clock = self._knob, request.todo, self._clock
        now = clock()
        while todo:
            (place, argument), started = todo.popleft(), now
            try:
                request.results[place] = await self._call(argument)
            except trio.Cancelled:
                raise
            except BaseException as error:
                request.fail(argument, error)
            else:
                if (now := clock()) > self._report_at:
                    self._report(now)
                knob.record(started, now, _samples_in(argument))
            if request.end_call():
                request.done.set()
            if not self._count <= knob.value <= self._limit:
                return

    def _report(self, now: float) -> None:
        before, self._at_work = self._at_work, seconds_at_work()
        self._knob.add_cpu(self._at_work - before)
        self._report_at = now + _REPORT / 4


class ThreadLanes(Lanes):
    """A lane's thread goes from one request to the next by itself."""

    def __init__(
        self, call: Callable[[Any], Any], knob: Knob, nursery: trio.Nursery, threads: Threads
    ) -> None:
        super().__init__(knob, nursery, time.perf_counter)
        self._call = call
        self._threads = threads
        #: One entry for each thread that lingers, and what wakes one: True for a request, False to stop.
        self._lingering: list[None] = []
        self._nudges: SimpleQueue[bool] = SimpleQueue()

    def _add(self, wanted: int) -> None:
        nudged = max(0, min(wanted, len(self._lingering) - self._nudges.qsize()))
        for _ in range(nudged):
            self._nudges.put(True)
        super()._add(wanted - nudged)

    async def _work(self, request: Request) -> None:
        request.adopt()
        try:
            await self._threads.run(self._stint, request.meter)
        except trio.Cancelled:
            self._nudges.put(False)
            raise

    def _stint(self, meter: Meter | None) -> None:
        """Make calls for the stage with that meter, until there are none or lanes must come or go."""
        knob = self._knob
        began = reported = now = time.perf_counter()
        first_cpu = cpu = time.thread_time()
        interval = min(_REPORT * max(1, knob.value / _MANY), _LONGEST_REPORT)
        while self._count <= knob.value <= self._limit and now - began < _STINT:
            if cpu - first_cpu > _STINT_CPU or (taken := self._take(meter) or self._linger(meter)) is None:
                break
            request, place, argument = taken
            started = time.perf_counter()
            try:
                request.results[place] = self._call(argument)
            except BaseException as error:
                request.fail(argument, error)
            if (now := time.perf_counter()) - reported > interval:
                reported, before, cpu = now, cpu, time.thread_time()
                knob.add_cpu(cpu - before)
            if request.failure is None:
                knob.record(started, now, _samples_in(argument))
            if request.end_call():
                request.set_done_from_afar()
        knob.add_cpu(time.thread_time() - cpu)

    def _linger(self, meter: Meter | None) -> tuple[Request, int, Any] | None:
        if self._knob.value < _MANY:
            return None
        self._lingering.append(None)
        with suppress(Empty):
            # This looks only once it counts as lingering, or a request could come in between and wake nobody.
            while not self._has_calls() and self._nudges.get(timeout=_LINGER):
                pass
        self._lingering.pop()
        return self._take(meter)

    def _has_calls(self) -> bool:
        return any(request.todo for request in self._requests.copy())

    def _take(self, meter: Meter | None) -> tuple[Request, int, Any] | None:
        # Only the loop removes requests. Those at the front may be used up, and may go while this looks.
        for place in itertools.count():
            try:
                request = self._requests[place]
            except IndexError:
                break
            if request.todo:
                if request.meter is not meter:
                    break
                try:
                    return request, *request.todo.popleft()
                except IndexError:
                    continue
        return None


class AsyncioLanes:
    """Tasks on the asyncio loop, as many as `knob` says. Only whole requests pass between it and Trio."""

    def __init__(
        self, call: Callable[[Any], Awaitable[Any]], knob: Knob, nursery: trio.Nursery, loop: Loop
    ) -> None:
        self._call, self._knob, self._loop = call, knob, loop
        self._haste = Haste()
        # All that follows is for the asyncio loop's thread.
        self._requests: deque[Request] = deque()
        self._lanes: set[asyncio.Task[None]] = set()
        self._limit = 0
        self._ending = False
        self._report_at, self._at_work = 0.0, math.inf
        nursery.start_soon(self._live)

    async def _live(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(self._haste.patience(PATIENCE), shield=True):
                await Task(self._loop, self._end).wait()

    async def _end(self) -> None:
        self._ending = True
        self._requests.clear()
        for lane in self._lanes:
            lane.cancel()
        await asyncio.gather(*self._lanes, return_exceptions=True)

    async def serve(self, request: Request) -> None:
        """After a cancellation, the calls under way go on, and keep their lanes until they end."""
        if request.todo:
            self._loop.call_soon_threadsafe(self._accept, request)
            try:
                await request.done.wait()
            finally:
                request.todo.clear()

    def _accept(self, request: Request) -> None:
        if not self._ending:
            self._requests.append(request)
            self._add(len(request.todo))

    def _add(self, wanted: int) -> None:
        self._limit = self._knob.value
        for _ in range(min(wanted, self._limit - len(self._lanes))):
            self._lanes.add(self._loop.create_task(self._lane()))

    async def _lane(self) -> None:
        knob, requests, lanes, clock = self._knob, self._requests, self._lanes, time.perf_counter
        now = clock()
        while requests and len(lanes) <= knob.value:
            request = requests[0]
            try:
                (place, argument), started = request.todo.popleft(), now
            except IndexError:
                requests.popleft()
                continue
            try:
                request.results[place] = await self._call(argument)
            except GeneratorExit:
                raise
            except BaseException as error:
                request.fail(argument, error)
            else:
                if (now := clock()) > self._report_at:
                    self._report(now)
                knob.record(started, now, _samples_in(argument))
            if request.end_call() and not self._ending:
                request.set_done_from_afar()
            if knob.value != self._limit:
                self._add(sum(len(request.todo) for request in requests))
        lanes.discard(asyncio.current_task())

    def _report(self, now: float) -> None:
        before, self._at_work = self._at_work, self._loop.seconds_at_work()
        self._knob.add_cpu(max(0.0, self._at_work - before))
        self._report_at = now + _REPORT / 4


def _samples_in(argument: Any) -> int:
    return 1 if isinstance(argument, int) else len(argument)
