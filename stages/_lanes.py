"""Making many calls to a reader at once, with no task or thread hop for each."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from ..pipeline._tasks import gather
from ..pipeline._threads import Threads


class Request:
    """Calls to be made, one per argument. Each worker takes the next one that nobody has started."""

    def __init__(self, arguments: list[Any]) -> None:
        self.results: list[Any] = [None] * len(arguments)
        #: The argument of the first call that raised, and what it raised.
        self.failure: tuple[Any, BaseException] | None = None
        self.todo = deque(enumerate(arguments))
        self.missing = len(arguments)
        self.done = trio.Event()

    def fail(self, argument: Any, error: BaseException) -> None:
        self.failure = self.failure or (argument, error)
        self.todo.clear()


async def serve_on_threads(
    call: Callable[[Any], Any], request: Request, threads: Threads, workers: int
) -> None:
    def work() -> None:
        while True:
            try:
                place, argument = request.todo.popleft()
            except IndexError:
                return
            try:
                request.results[place] = call(argument)
            except Exception as error:
                request.fail(argument, error)

    try:
        await gather([partial(threads.run, work)] * min(workers, request.missing))
    finally:
        # After a cancellation, each thread stops at the end of its call.
        request.todo.clear()


class Lanes:
    """Long-lived tasks that await `call`, serving requests in the order they came."""

    def __init__(self, call: Callable[[Any], Awaitable[Any]], nursery: trio.Nursery) -> None:
        self._call = call
        self._nursery = nursery
        self._requests: deque[Request] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        self._count = 0

    async def serve(self, request: Request, workers: int) -> None:
        self._requests.append(request)
        woken = len(self._idle.unpark(count=request.missing))
        for _ in range(min(request.missing - woken, workers - self._count)):
            self._count += 1
            self._nursery.start_soon(self._lane)
        try:
            await request.done.wait()
        finally:
            request.todo.clear()

    async def _lane(self) -> None:
        while True:
            if not self._requests:
                await self._idle.park()
            elif self._requests[0].todo:
                await self._call_once(self._requests[0])
            else:
                self._requests.popleft()

    async def _call_once(self, request: Request) -> None:
        place, argument = request.todo.popleft()
        try:
            request.results[place] = await self._call(argument)
        except trio.Cancelled:
            raise
        except BaseException as error:
            request.fail(argument, error)
        request.missing -= 1
        if request.failure or not request.missing:
            request.done.set()
