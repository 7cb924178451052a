"""A loader's worker processes, which live while anyone holds them."""

import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, Self, TypeVar

import trio

from ...pipeline._internal import Meter, clue, current_meter, on_engine_thread
from ._crew import STOPPED, Crew
from ._job import Recipe
from ._serve import Reply

T = TypeVar("T")


async def on_own_thread(function: Callable[..., T], *args: Any) -> T:
    """For a call that waits for a worker. When cancelled it returns at once, and the result is dropped."""
    return await trio.to_thread.run_sync(
        function, *args, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
    )


class Pool:
    """The workers start with the first call, since a store may have every sample already.

    Each start sends the recipe anew, so a dataset that was changed in between arrives changed.
    """

    recipe: Recipe

    def __init__(self, count: int) -> None:
        self.count = count
        # Reentrant, since the garbage collector may end a hold at any moment.
        self._lock = threading.RLock()
        self._crew: Crew | None = None
        self._holders = 0

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        self._acquire()
        try:
            yield
        finally:
            if (crew := self._release()) is not None:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(crew.join, limiter=trio.CapacityLimiter(1))

    def call(self, meter: Meter | None, about: str, method: str, *arguments: Any) -> Reply:
        """A worker's reply, whose CPU time is charged to `meter`. What the worker raised is raised."""
        with self._lock:
            if not self._holders:
                raise RuntimeError(STOPPED)
            crew = self._crew = self._crew or Crew(self.recipe, self.count)
        reply = crew.call(method, arguments, about)
        if meter is not None:
            meter.add_cpu(reply.cpu_seconds)
            meter.note(processes=self.count)
        if reply.error is not None:
            raise reply.error
        return reply

    async def ask(self, about: str, method: str, *arguments: Any) -> Reply:
        """`call`, for the current stage."""
        with clue(lambda: crew.whereabouts(about) if (crew := self._crew) else ""):
            return await on_own_thread(self.call, current_meter.get(), about, method, *arguments)

    def _acquire(self) -> None:
        with self._lock:
            self._holders += 1

    def _release(self) -> Crew | None:
        """The crew, if this has dismissed it."""
        with self._lock:
            self._holders -= 1
            if self._holders or (crew := self._crew) is None:
                return None
            self._crew = None
        crew.dismiss()
        return crew


class Hold:
    """Keeps a pool's workers between loops, until it is left or dropped. For use outside Trio."""

    def __init__(self) -> None:
        self._held: tuple[Pool, weakref.finalize[Any, Hold]] | None = None

    @contextmanager
    def keeping(self, pool: Pool | None) -> Iterator[None]:
        """Hold `pool` from now on. An error lets go, so that the next loop has new workers and new copies."""
        self._take(pool)
        try:
            yield
        except GeneratorExit:  # a break
            raise
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        held, self._held = self._held, None
        if held is not None and held[1].detach() and (crew := held[0]._release()) is not None:
            crew.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def _take(self, pool: Pool | None) -> None:
        if pool is not None and self._held is None:
            pool._acquire()
            self._held = pool, weakref.finalize(self, _drop, pool, os.getpid())


def _drop(pool: Pool, owner: int) -> None:
    crew = pool._release() if os.getpid() == owner else None
    # The garbage collector may run on a thread whose call the crew waits for.
    if crew is not None and not on_engine_thread():
        crew.join()
