"""The loop that takes a run's results, as its stages see it."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from ._measuring._compute import ComputeMeter
from ._stalls import clue
from ._threads import Call, Executor

T = TypeVar("T")


class Consumer:
    """Its thread makes the calls that are given to `executor`, whenever it waits for a result."""

    def __init__(self, executor: Executor, meter: ComputeMeter) -> None:
        self.executor, self._meter = executor, meter
        self._asked = (0.0, 0)

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        self.executor(call := Call(partial(function, *args)))
        try:
            with clue(lambda: None if call.waits else ""):
                result: T = await call.result()
            return result
        finally:
            call.withdraw()

    def seconds_per_sample(self) -> float | None:
        """What it has spent on each sample since this was last asked, without its waits."""
        now = self._meter.read()
        (seconds, samples), self._asked = self._asked, (now.busy_seconds, now.samples)
        return (now.busy_seconds - seconds) / (now.samples - samples) if now.samples > samples else None


#: That of the run for which the current task works.
consumer: ContextVar[Consumer | None] = ContextVar("consumer", default=None)
