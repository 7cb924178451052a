"""Small pieces of structured concurrency that keep users' exceptions out of exception groups."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from functools import partial
from typing import Any, TypeVar

import trio

from ._threads import PATIENCE, Threads

T = TypeVar("T")


def is_async(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def sole_error(error: BaseException) -> BaseException:
    """The exception inside groups of one."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


@asynccontextmanager
async def plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery from which the first exception comes out as itself."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        errors = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)]
        first = (errors or group.exceptions)[0]
    # Raised out here so that the group does not become its context.
    raise first


async def gather(calls: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """The results of calls made side by side. The first failure cancels the rest."""
    if len(calls) == 1:
        return [await calls[0]()]
    results: list[Any] = [None] * len(calls)

    async def keep(place: int) -> None:
        results[place] = await calls[place]()

    async with plain_nursery() as nursery:
        for place in range(len(calls)):
            nursery.start_soon(keep, place)
    return results


class Life:
    """An actor's start and stop, around a user's object that may be a context manager.

    Only `stop` ends the body, not a cancellation from outside, so that the object can still await while it
    is left. It has a few seconds for that.
    """

    def __init__(self, owner: object, name: str, threads: int) -> None:
        self._owner = owner
        self._name = name
        self._threads = threads
        #: What entering an async context manager gave.
        self.entered: Any = None
        self._whole = trio.CancelScope(shield=True)
        self._body = trio.CancelScope()

    async def live(self, body: Callable[[Threads], Awaitable[None]]) -> None:
        owner = self._owner
        with self._whole:
            async with AsyncExitStack() as stack:
                if isinstance(owner, AbstractAsyncContextManager):
                    self.entered = await stack.enter_async_context(owner)
                    owner = None
                threads = await stack.enter_async_context(Threads(self._name, self._threads))
                with self._body:
                    if isinstance(owner, AbstractContextManager):
                        await threads.enter(owner)
                    await body(threads)

    def stop(self) -> None:
        self._body.cancel()
        self._whole.deadline = min(self._whole.deadline, trio.current_time() + 2 * PATIENCE)
