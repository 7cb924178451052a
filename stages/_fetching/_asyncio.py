"""The asyncio loop for readers that say `async_library = "asyncio"`.

A process has one, since clients and locks are bound to the loop that first used them, and readers share those
and keep them between epochs. Its thread runs only while such a reader is open.
"""

import asyncio
import atexit
import os
import selectors
import threading
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from types import AsyncGeneratorType
from typing import Any, Generic, TypeVar

import trio

from ...pipeline._internal import PATIENCE, Haste

T = TypeVar("T")


def needs_asyncio(reader: object, *, awaits: bool) -> bool:
    """`awaits` says whether its samples come from coroutines."""
    if not (awaits or isinstance(reader, AbstractAsyncContextManager)):
        return False
    if (library := getattr(reader, "async_library", "trio")) not in ("asyncio", "trio"):
        raise ValueError(
            f"{type(reader).__name__}.async_library is {library!r}, so its coroutines have no loop to run "
            'on. Set it to "asyncio" or "trio".'
        )
    return library == "asyncio"


def from_afar(function: Callable[[], object]) -> Callable[[], None]:
    """What any thread may call to have `function` called on the present Trio loop."""
    token = trio.lowlevel.current_trio_token()

    def call() -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(function)

    return call


class _Selector(selectors.DefaultSelector):
    idle_seconds = 0.0

    def select(self, timeout: float | None = None) -> Any:
        if timeout == 0:
            return super().select(0)
        began = time.perf_counter()
        events = super().select(timeout)
        self.idle_seconds += time.perf_counter() - began
        return events


class Loop(asyncio.SelectorEventLoop):
    """It runs from the first `join` to the last `leave`."""

    def __init__(self) -> None:
        self._idling = _Selector()
        super().__init__(self._idling)
        self._users, self._counting = 0, threading.Lock()
        self._runner: threading.Thread | None = None

    def __del__(self) -> None:
        """Closing it in a forked child would take the parent's sockets out of their shared selector."""

    def seconds_at_work(self) -> float:
        """For its own coroutines: a clock that stands still while it has nothing to do."""
        return time.perf_counter() - self._idling.idle_seconds

    def join(self) -> None:
        with self._counting:
            if not self._users:
                self._unused = self.create_future()
                run = partial(self._run, self._runner, self._unused)
                self._runner = threading.Thread(target=run, name="headrace-loop-asyncio", daemon=True)
                self._runner.start()
            self._users += 1

    async def leave(self, patience: float) -> None:
        ended = trio.Event()
        with self._counting:
            self._users -= 1
            if self._users or (runner := self._runner) is None:
                return
            self.call_soon_threadsafe(self._unused.set_result, from_afar(ended.set))
        with trio.move_on_after(patience, shield=True):
            await ended.wait()
            runner.join()

    def _run(self, earlier: threading.Thread | None, unused: asyncio.Future[Callable[[], None]]) -> None:
        """`unused` gives what to call at the end."""
        if earlier is not None:
            earlier.join()
        self.set_default_executor(executor := ThreadPoolExecutor(thread_name_prefix="headrace-asyncio"))
        while not unused.done():
            with suppress(SystemExit, KeyboardInterrupt):  # whoever awaits that task gets it too
                self.run_until_complete(asyncio.wait([unused]))
        # A call that never returns must not hold up the next thread.
        closer = threading.Thread(target=executor.shutdown, name="headrace-asyncio-stop", daemon=True)
        with suppress(RuntimeError):  # the program is ending
            closer.start()
            closer.join(PATIENCE)
        unused.result()()

    def end(self) -> None:
        """Cancel the tasks that readers have left behind, which have stood still since."""
        if self._runner is None or not self._runner.is_alive():
            for task in (tasks := asyncio.all_tasks(self)):
                task.cancel()
            if tasks:
                self.run_until_complete(asyncio.wait(tasks, timeout=PATIENCE))
            self.close()


_loops: dict[int, Loop] = {}


def _this_process_loop() -> Loop:
    if (process := os.getpid()) not in _loops:
        _loops.setdefault(process, Loop())
    return _loops[process]


@atexit.register
def _end_loop() -> None:
    if (loop := _loops.pop(os.getpid(), None)) is not None:
        loop.end()


class Task(Generic[T]):
    """A coroutine on the asyncio loop, for Trio tasks to wait for."""

    def __init__(self, loop: Loop, function: Callable[[], Awaitable[T]]) -> None:
        self._loop, self._haste = loop, Haste()
        self._outcome: Future[T] = Future()
        self._ended = trio.Event()
        loop.call_soon_threadsafe(self._start, function, from_afar(self._ended.set))

    def _start(self, function: Callable[[], Awaitable[T]], tell: Callable[[], None]) -> None:
        self._task = self._loop.create_task(self._run(function))
        self._task.add_done_callback(lambda _: tell())

    async def _run(self, function: Callable[[], Awaitable[T]]) -> None:
        try:
            self._outcome.set_result(await function())
        except BaseException as error:
            self._outcome.set_exception(error)

    async def wait(self) -> T:
        """Cancelling this cancels the coroutine, and gives it a moment to end."""
        try:
            await self._ended.wait()
        except trio.Cancelled:
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            with trio.move_on_after(self._haste.patience(PATIENCE), shield=True):
                await self._ended.wait()
            raise
        return self._outcome.result(0)


class OnAsyncio:
    """Keeps the loop running for a reader. One task enters and leaves that, as task groups require."""

    def __init__(self, reader: object) -> None:
        self._context = reader if isinstance(reader, AbstractAsyncContextManager) else nullcontext()
        self._leaving, self._haste = asyncio.Event(), Haste()
        self._entered = False

    async def __aenter__(self) -> None:
        self.loop = _this_process_loop()
        self.loop.join()
        settled = trio.Event()
        tell = from_afar(settled.set)
        self._task = Task(self.loop, lambda: self._stay(tell))
        try:
            await settled.wait()
        finally:
            if not (self._entered and settled.is_set()):
                await self.__aexit__()

    async def _stay(self, tell: Callable[[], None]) -> None:
        try:
            async with self._context:
                self._entered = True
                tell()
                await self._leaving.wait()
        finally:
            tell()

    async def call(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        return await Task(self.loop, partial(function, *args)).wait()

    @asynccontextmanager
    async def iterating(self, stream: AsyncIterable[T]) -> AsyncIterator[AsyncIterator[T]]:
        """One pass over a stream, to be drawn from within `call`."""

        async def begin() -> AsyncIterator[T]:
            return aiter(stream)

        iterator = await self.call(begin)
        try:
            yield iterator
        finally:
            if isinstance(iterator, AsyncGeneratorType) and not iterator.ag_running:
                with trio.move_on_after(self._haste.patience(PATIENCE), shield=True):
                    await self.call(iterator.aclose)

    async def __aexit__(self, *error: object) -> None:
        self.loop.call_soon_threadsafe(self._leaving.set)
        try:
            await self._task.wait()
        finally:
            await self.loop.leave(self._haste.patience(PATIENCE))
