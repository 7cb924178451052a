"""Holding one of the user's objects open for all the runs that use it.

Runs overlap: a peek inside a loop, two loops side by side, the loaders of a split. However many there are,
and on whichever Trio loops, the object is entered once, is left after the last, and has one set of threads.
"""

import contextvars
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any, Self, TypeVar

import trio

from . import _background as background
from ._life import Contexts, Life
from ._measuring._meters import current_meter
from ._tasks import sole_error, within
from ._threads import Threads, inline_executor

T = TypeVar("T")
H = TypeVar("H", bound="Host")

_lock = threading.RLock()
_hosts: dict[object, Any] = {}


def is_context_manager(thing: object) -> bool:
    return isinstance(thing, AbstractContextManager | AbstractAsyncContextManager)


class Host:
    """A task that enters `owner`, and has up to `threads` threads for its calls.

    An object whose calls or whose entering Trio `awaits` lives on the Trio loop that first uses it. Any other
    lives on the background loop, which no caller can block. `contexts` are entered in the object's place.
    """

    #: These are there once `call` has begun.
    threads: Threads
    nursery: trio.Nursery

    def __init__(
        self, owner: Any, name: str, threads: float, *, awaits: bool, contexts: Contexts | None = None
    ) -> None:
        self.owner = owner
        contexts = contexts or Contexts.of(owner)
        self._life = Life(owner, name, threads, contexts)
        stays = awaits or contexts.awaited is owner
        self._token = trio.lowlevel.current_trio_token() if stays else background.token()
        # Coroutines with nothing to enter may run on several loops at once.
        self._key = (id(owner), type(self), self._token if awaits and not is_context_manager(owner) else None)
        self._users, self._turns = 0, trio.CapacityLimiter(1)
        self._ready, self._unused, self._ended = trio.Event(), trio.Event(), trio.Event()
        self._calls: set[trio.CancelScope] = set()
        self._error: BaseException | None = None
        self._error_seen = False

    async def call(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        """Await `function(*args)` on the host's loop, once the object has been entered."""
        return await self._on_its_loop(self._call, function, args)

    async def run(self, work: Callable[[Any], T], item: Any, threads: int, timeout: float | None) -> T:
        """`work(item)` on one of so many threads. Raises `Overdue` once it has taken `timeout`.

        A call keeps its thread when its run is cancelled, so that the other runs' calls do not overlap it.
        """
        self._turns.total_tokens = self.threads.limiter.total_tokens = max(threads, self._turns.total_tokens)
        await self._turns.acquire_on_behalf_of(ended := trio.Event())
        outcome: Future[T] = Future()

        async def finish() -> None:
            try:
                outcome.set_result(await within(timeout, partial(self.threads.run, work), item))
            except trio.Cancelled:
                raise
            except BaseException as error:
                outcome.set_exception(error)
            self._turns.release_on_behalf_of(ended)
            ended.set()

        self.nursery.start_soon(finish)
        await ended.wait()
        return outcome.result()

    def tell(self, failure: BaseException | None) -> None:
        """Say what the object is told went wrong, if it is left now."""
        self._life.failure = failure

    def _explain(self, error: BaseException) -> None:
        """A subclass may add a note to what entering or leaving raised."""

    async def _on_its_loop(self, function: Callable[..., Awaitable[T]], *args: Any) -> T:
        if self._token is trio.lowlevel.current_trio_token():
            return await function(*args)
        return await background.call(_in_context, contextvars.copy_context(), function, args)

    async def _call(self, function: Callable[..., Awaitable[T]], args: tuple[Any, ...]) -> T:
        if not self._ready.is_set():
            await self._ready.wait()
        if self._error is None:
            with trio.CancelScope() as scope:
                self._calls.add(scope)
                try:
                    return await function(*args)
                finally:
                    self._calls.remove(scope)
        self._error_seen = True
        raise self._error or RuntimeError(f"{type(self.owner).__name__} has been closed")

    def _join(self) -> Self:
        """The object's host with one more user: this one, unless it has one."""
        with _lock:
            host: Self | None = _hosts.get(self._key)
            here = trio.lowlevel.current_trio_token()
            if host is not None and host._token is not here and not background.is_loop(host._token):
                raise RuntimeError(
                    f"{type(self.owner).__name__} is open on the Trio loop of an `async with open()`, and "
                    "its coroutines cannot run on a second one. Leave that block first, or loop inside it."
                )
            if host is None or not host._users:
                context = contextvars.copy_context()
                self._token.run_sync_soon(
                    partial(trio.lowlevel.spawn_system_task, context=context), self._act, host
                )
                host = _hosts[self._key] = self
            host._users += 1
            return host

    async def _act(self, earlier: "Host | None") -> None:
        current_meter.set(None)  # the object outlives the stage that opened it
        try:
            if earlier is not None:
                await earlier._on_its_loop(earlier._ended.wait)
                del earlier
            await self._life.live(self._serve)
        except BaseException as error:
            self._error = sole_error(error)
            self._explain(self._error)
        for call in self._calls:
            call.cancel()
        self._ready.set()
        self._ended.set()

    async def _serve(self, threads: Threads) -> None:
        self.threads = threads
        async with trio.open_nursery() as self.nursery:
            self._ready.set()
            await self._unused.wait()
            self.nursery.cancel_scope.cancel()

    async def _leave(self, patient: bool) -> None:
        with _lock:
            self._users -= 1
            if self._users:
                return
        try:
            if patient:
                await self._on_its_loop(self._end, False)
        finally:
            with trio.CancelScope(shield=True):
                await self._on_its_loop(self._end, True)
            with _lock:
                if _hosts.get(self._key) is self:
                    del _hosts[self._key]
            if self._error is not None and not self._error_seen:
                raise self._error

    async def _end(self, hurried: bool) -> None:
        self._life.leave_on(inline_executor.get())
        if hurried:
            self._life.stop()
        self._unused.set()
        await self._ended.wait()


@asynccontextmanager
async def hosted(candidate: H, *, patient: bool = False) -> AsyncIterator[H]:
    """The host of `candidate`'s object, which is `candidate` unless the object is open already.

    The last to go waits until the object has been left: without limit if it is `patient` and not cancelled.
    """
    host = candidate._join()
    try:
        yield host
    finally:
        await host._leave(patient)


async def _in_context(context: contextvars.Context, function: Callable[..., Awaitable[T]], args: Any) -> T:
    for variable, value in context.items():
        variable.set(value)
    return await function(*args)


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _hosts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
