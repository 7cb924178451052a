"""Time-outs and retries of single calls to a reader."""

import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import trio

from ...pipeline._internal import Knob, Threads, check_timeout, whole_number, with_retries

_SHOWN = 8

#: Takes one index or an array of them.
Call = Callable[[Any], Awaitable[Any]]


class NeverBegun(TimeoutError):
    """A call has timed out behind an earlier one, so its own samples are not at fault."""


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
    """Calls to a reader that is not thread-safe. One that has been given up keeps its turn until it ends."""

    def __init__(self) -> None:
        self._turn = trio.Semaphore(1)

    async def attempt(
        self, nursery: trio.Nursery, call: Call, persistence: Persistence, reader: str, argument: Any
    ) -> Any:
        with trio.move_on_after(persistence.timeout or math.inf) as waiting:
            await self._turn.acquire()
        if waiting.cancelled_caught:
            raise NeverBegun(
                f"{reader} is still in an earlier call, and with thread_safe = False no other can begin. "
                "Give the reader a time-out of its own, or use processes=."
            )
        outcome: Future[Any] = Future()
        ended = trio.Event()

        async def finish() -> None:
            try:
                outcome.set_result(await call(argument))
            except trio.Cancelled:
                raise
            except BaseException as error:
                outcome.set_exception(error)
            self._turn.release()
            ended.set()

        nursery.start_soon(finish)
        await persistence.attempt(lambda _: ended.wait(), reader, argument)
        return outcome.result()
