"""Calling a reader's `__getitem__` for many samples at once, with no task or thread hop per sample."""

from collections import deque
from functools import partial
from typing import Any

import trio

from ..pipeline._tasks import gather
from ..pipeline._threads import Threads


class Request:
    """Samples to be read. Each worker takes the next one that nobody has started."""

    def __init__(self, indices: list[int]) -> None:
        self.samples: list[Any] = [None] * len(indices)
        self.failure: tuple[int, BaseException] | None = None
        self.todo = deque(enumerate(indices))
        self.missing = len(indices)
        self.done = trio.Event()

    def fail(self, index: int, error: BaseException) -> None:
        self.failure = self.failure or (index, error)
        self.todo.clear()


async def read_on_threads(reader: Any, request: Request, threads: Threads, workers: int) -> None:
    def work() -> None:
        while True:
            try:
                row, index = request.todo.popleft()
            except IndexError:
                return
            try:
                request.samples[row] = reader[index]
            except Exception as error:
                request.fail(index, error)

    try:
        await gather([partial(threads.run, work)] * min(workers, request.missing))
    finally:
        # After a cancellation, each thread stops at the end of its sample.
        request.todo.clear()


class Lanes:
    """Long-lived tasks that await an async `__getitem__`, serving requests in the order they came."""

    def __init__(self, reader: Any, nursery: trio.Nursery) -> None:
        self._reader = reader
        self._nursery = nursery
        self._requests: deque[Request] = deque()
        self._idle = trio.lowlevel.ParkingLot()
        self._count = 0

    async def read(self, request: Request, workers: int) -> None:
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
                await self._read_one(self._requests[0])
            else:
                self._requests.popleft()

    async def _read_one(self, request: Request) -> None:
        row, index = request.todo.popleft()
        try:
            request.samples[row] = await self._reader[index]
        except Exception as error:
            request.fail(index, error)
        request.missing -= 1
        if request.failure or not request.missing:
            request.done.set()
