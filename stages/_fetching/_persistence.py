"""Time-outs and retries of single calls to a reader."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import trio

from ...pipeline._internal import (
    Knob,
    Threads,
    check_timeout,
    give_up_on,
    is_stuck,
    log_retry,
    pauses,
    whole_number,
    with_retries,
)
from .._data._reader import name_of
from .._data._turn import turn
from ._asyncio import from_afar

_SHOWN = 8

#: Takes one index or an array of them.
Call = Callable[[Any], Awaitable[Any]]


@dataclass(frozen=True)
class Persistence:
    timeout: float | None = None
    retries: int = 0

    def timed_out(self, reader: str, argument: Any) -> TimeoutError:
        return TimeoutError(
            f"{reader} did not return {name_samples(argument)} within timeout={self.timeout:g} s. Check its "
            "storage, or raise timeout or retries."
        )

    async def repeat(self, attempt: Call, reader: str, argument: Any) -> Any:
        what = partial(name_samples, argument)
        return await with_retries(partial(attempt, argument), self.retries, reader, what)

    async def attempt(self, call: Call, reader: str, argument: Any) -> Any:
        with trio.move_on_after(self.timeout or math.inf):
            return await call(argument)
        raise self.timed_out(reader, argument)

    async def repeat_on_asyncio(self, call: Call, reader: str, argument: Any) -> Any:
        for pause in pauses(self.retries):
            try:
                return await self._attempt_on_asyncio(call, reader, argument)
            except Exception as error:
                log_retry(reader, error, name_samples(argument), pause)
            await asyncio.sleep(pause)
        return await self._attempt_on_asyncio(call, reader, argument)

    async def _attempt_on_asyncio(self, call: Call, reader: str, argument: Any) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await call(argument)
        except TimeoutError:
            if not limit.expired():  # the reader's own
                raise
        raise self.timed_out(reader, argument)


#: Each call is made once, and may take any time.
ONCE = Persistence()


def persistence_for(timeout: float | None, retries: int, *, stream: bool, inline: bool) -> Persistence:
    check_timeout(timeout)
    retries = whole_number("retries", retries, 0)
    if stream and (timeout or retries):
        raise ValueError(
            "timeout and retries are for a reader with a length: a stream cannot be asked for a sample "
            "again. Leave them out, and let the stream itself time out and reconnect."
        )
    # A call on the loop's own thread cannot be left behind, and may be standing in a debugger.
    return Persistence(None if inline or timeout in (None, math.inf) else timeout, retries)


def name_samples(argument: Any) -> str:
    indices = np.ravel(argument)
    shown = ", ".join(map(str, indices[:_SHOWN].tolist()))
    rest = f" and {len(indices) - _SHOWN:,} more" * (len(indices) > _SHOWN)
    return f"sample{'s' * (len(indices) != 1)} {shown}{rest}"


async def on_thread(threads: Threads, knob: Knob, call: Callable[[Any], Any], argument: Any) -> Any:
    """When this is cancelled, the call goes on, and the next one gets another thread."""

    def measured() -> Any:
        before = time.thread_time()
        try:
            return call(argument)
        finally:
            knob.add_cpu(time.thread_time() - before)

    return await threads.run(measured)


class InTurn:
    """Calls to a reader that is not thread-safe. A time-out counts from when the call has the turn."""

    def __init__(
        self,
        reader: Any,
        call: Callable[[Any], Any],
        run: Callable[[Callable[[Any], Any], Any], Awaitable[Any]],
        nursery: trio.Nursery,
        persistence: Persistence,
    ) -> None:
        """`run` makes a call on the reader's thread. It is not cancelled, so the next stays on that one."""
        self._reader, self._call, self._run = reader, call, run
        self._nursery, self._persistence = nursery, persistence

    async def attempt(self, argument: Any) -> Any:
        outcome: Future[Any] = Future()
        begun, ended = trio.Event(), trio.Event()
        tell = from_afar(begun.set)

        def in_turn(argument: Any) -> Any:
            with turn(self._reader):
                if outcome.set_running_or_notify_cancel():
                    tell()
                    return self._call(argument)
            return None

        async def finish() -> None:
            try:
                settle = partial(outcome.set_result, await self._run(in_turn, argument))
            except trio.Cancelled:
                raise
            except BaseException as error:
                settle = partial(outcome.set_exception, error)
            if not outcome.cancelled():
                settle()
            begun.set()
            ended.set()

        self._nursery.start_soon(finish)
        name = name_of(self._reader)
        while not begun.is_set():
            with trio.move_on_after(self._persistence.timeout or math.inf):
                await begun.wait()
            if not begun.is_set() and is_stuck(self._reader) and outcome.cancel():
                raise TimeoutError(
                    f"{name} is still in an earlier call, so no other can begin. Give the reader a time-out "
                    "of its own, or thread_safe = True if threads may call it at once, or use processes=."
                )
        try:
            await self._persistence.attempt(lambda _: ended.wait(), name, argument)
        except TimeoutError:
            give_up_on(self._reader, at_once=True)
            raise
        return outcome.result()
