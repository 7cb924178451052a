"""Small pieces of structured concurrency that keep users' exceptions out of exception groups."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from types import AsyncGeneratorType
from typing import Any, TypeVar

import trio

from ._interruption import Haste

T = TypeVar("T")


def is_async(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)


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
    try:
        raise first
    finally:
        # Or the traceback would hold itself, and every frame in it, until a full collection.
        del errors, first


@asynccontextmanager
async def closed_in_time(iterator: object, seconds: float) -> AsyncIterator[None]:
    """Close an async generator after the block, even when cancelled, and give that so many seconds.

    The scope is opened before the block, since those that the generator has open must lie inside it.
    """
    failure: BaseException | None = None
    haste = Haste()
    with trio.CancelScope() as scope:
        try:
            yield
        except Exception as error:
            failure = error
            raise
        finally:
            if isinstance(iterator, AsyncGeneratorType):
                scope.shield, scope.deadline = True, trio.current_time() + haste.patience(seconds)
                try:
                    await iterator.aclose()
                except BaseExceptionGroup as group:  # a nursery wraps even the request to close
                    if (rest := group.split(GeneratorExit)[1]) is not None:
                        raise rest from None
    if failure is not None:  # running out of time must not hide it
        raise failure


class Overdue(Exception):
    """Not `TimeoutError`, which the user's own code may raise."""


async def within(seconds: float | None, function: Callable[[Any], Awaitable[T]], argument: Any) -> T:
    with trio.move_on_after(seconds or math.inf):
        return await function(argument)
    raise Overdue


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
