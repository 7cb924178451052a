"""The one background thread that runs Trio for callers that are not inside Trio themselves."""

# Imported first so that its exit hook runs after ours: zarr-python reads through an executor.
import concurrent.futures.thread  # noqa: F401
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

import trio

from ._interruption import LOOK_EVERY, Haste, hurry, look_up
from ._stragglers import let_stragglers_sleep
from ._tasks import is_cancellation
from ._threads import EXIT_PATIENCE, PATIENCE, mark_engine_thread
from ._turn import StandingAside

T = TypeVar("T")

#: After a signal, how long the program's end waits for the loop.
_HURRIED_PATIENCE = 2.0


class Job(Generic[T]):
    """A coroutine running on the background loop. Any thread may use it."""

    def __init__(self, loop: "_Loop") -> None:
        self.future: Future[T] = Future()
        self._loop = loop
        self._scope = trio.CancelScope()

    @property
    def alive(self) -> bool:
        """False once it has ended, and in a forked child, which has none of its threads."""
        return self._loop.in_use and not self.future.done()

    def call_soon(self, function: Callable[[], object]) -> None:
        """Call `function` on the loop, unless the loop has ended. Safe in finalizers and signal handlers."""
        if self._loop.in_use:
            with suppress(trio.RunFinishedError):
                self._loop.token.run_sync_soon(function)

    def cancel(self) -> None:
        """Cancel the coroutine without waiting. Its future then raises `CancelledError`."""
        self.call_soon(self._scope.cancel)

    async def wait(self) -> None:
        """Return once the coroutine has ended. For a task on any Trio loop."""
        token, ended = trio.lowlevel.current_trio_token(), trio.Event()

        def wake(_: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(ended.set)

        self.future.add_done_callback(wake)
        await ended.wait()

    def _start(self, nursery: trio.Nursery, function: Callable[..., Awaitable[T]], args: Any) -> None:
        try:
            nursery.start_soon(self._run, function, args)
        except RuntimeError:  # the program is ending, and the nursery has closed
            self.future.set_exception(CancelledError())

    async def _run(self, function: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> None:
        try:
            with self._scope:
                self.future.set_result(await function(*args))
        except BaseException as error:
            if is_cancellation(error):
                raise
            self.future.set_exception(error)
        finally:
            if not self.future.done():
                self.future.set_exception(CancelledError())


class _Loop:
    def __init__(self) -> None:
        #: Finalizers ask this first: while the interpreter is torn down, a module's globals may be None.
        self.in_use = True
        #: That of the latest job.
        self.haste = Haste()
        self._started = threading.Event()
        self.thread = threading.Thread(target=trio.run, args=(self._main,), name="headrace-loop", daemon=True)
        self.thread.start()
        self._started.wait()

    async def _main(self) -> None:
        mark_engine_thread()
        self.token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as self.nursery:
            self._started.set()
            await trio.sleep_forever()


_lock = threading.RLock()
_loop: _Loop | None = None
_exit_hooks: list[Callable[[], None]] = []
#: The threads that have used the loop. Those that the program waits for must still be able to.
_users: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _started() -> _Loop:
    global _loop
    with _lock:
        _loop = _loop or _Loop()
        _users.add(threading.current_thread())
        return _loop


def token() -> trio.lowlevel.TrioToken:
    """That of the background loop, which starts if need be."""
    return _started().token


def is_loop(token: trio.lowlevel.TrioToken) -> bool:
    return _loop is not None and _loop.token is token


def submit(function: Callable[..., Awaitable[T]], *args: Any) -> Job[T]:
    """Start `function(*args)` on the background loop."""
    loop = _started()
    loop.haste = Haste()
    job = Job[T](loop)
    try:
        loop.token.run_sync_soon(job._start, loop.nursery, function, args)
    except trio.RunFinishedError:  # the program is ending
        job.future.set_exception(CancelledError())
    return job


def run(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Run `function(*args)` on the background loop and wait for it. Ctrl-C cancels it."""
    job, began = submit(function, *args), time.monotonic()
    try:
        with StandingAside():
            while not wait([job.future], LOOK_EVERY).done:
                look_up(time.monotonic() - began)
        return job.future.result()
    except KeyboardInterrupt:
        hurry()
        raise
    finally:
        job.cancel()


async def call(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Await `function(*args)` on the background loop, from a task on any Trio loop."""
    if _loop is not None and _loop.thread is threading.current_thread():
        return await function(*args)
    job = submit(function, *args)
    try:
        await job.wait()
    finally:
        job.cancel()
    return job.future.result()


async def hold(opener: Callable[[], AbstractAsyncContextManager[object]]) -> None:
    """Stay inside a context manager until cancelled."""
    async with opener():
        await trio.sleep_forever()


@asynccontextmanager
async def holding(opener: Callable[[], AbstractAsyncContextManager[object]]) -> AsyncIterator[None]:
    """Stay inside a context manager on the background loop, for a task on any Trio loop."""
    job = submit(hold, opener)
    try:
        yield
    finally:
        job.cancel()
        with trio.CancelScope(shield=True):
            await job.wait()
        # Raising the cancellation would tie it and these frames into a cycle.
        if not isinstance(job.future.exception(), CancelledError):
            job.future.result()


def before_exit(hook: Callable[[], None]) -> None:
    """Call `hook` when the program ends, while the loop still runs. Later hooks run first."""
    _exit_hooks.append(hook)


def _shut_down() -> None:
    global _loop
    haste = _loop.haste if _loop else Haste()
    try:
        with _lock:
            users = list(_users)
        for thread in users:
            # An executor's threads end only in its own exit hook, which comes after this one.
            pooled = (
                getattr(getattr(thread, "_target", None), "__module__", "") == "concurrent.futures.thread"
            )
            if not (thread.daemon or pooled or thread is threading.current_thread()):
                thread.join()
        while _exit_hooks:
            _exit_hooks.pop()()
    finally:
        if (loop := _loop) is not None:
            loop.token.run_sync_soon(loop.nursery.cancel_scope.cancel)
            # Actors bound their own stop, so this limit is met only if a coroutine blocks the loop.
            loop.thread.join(_HURRIED_PATIENCE if haste else PATIENCE + EXIT_PATIENCE)
            _loop, loop.in_use = None, False


def _forget_parent() -> None:
    global _lock, _loop
    if _loop is not None:
        _loop.in_use = False
    _lock, _loop = threading.RLock(), None
    _exit_hooks.clear()


# `atexit` is too late: by then executors refuse work and no thread can start.
threading._register_atexit(_shut_down)  # type: ignore[attr-defined]
let_stragglers_sleep()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
