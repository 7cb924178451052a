"""A loader's worker processes: what they do for it, and keeping them while anyone holds them.

Built-in readers release the GIL and async ones share a loop, so those are read here as ever, and their rows
go to a worker for the transforms. Any other reader is read by the worker that transforms its samples, unless
a store or `skip_bad` has to see them in between.
"""

import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import trio

from ...pipeline._internal import Meter, clue, current_meter, gather
from .._data._columns import Indices
from .._data._reader import Reader
from .._data._rows import Rows, reads_async, reads_batches, whole_samples
from .._fetching._fetcher import Fetches, attached
from .._views._view import leaves
from ._crew import STOPPED, Crew
from ._job import Recipe
from ._serve import Reply
from ._worker import LINES

T = TypeVar("T")


class Pool:
    """The workers start with the first call, since a store may have every sample already.

    Each start sends the recipe anew, so a dataset that was changed in between arrives changed.
    """

    def __init__(self, count: int, recipe: Recipe) -> None:
        self.count, self.recipe = count, recipe
        #: The calls that may be under way.
        self.lines = LINES * count
        # Reentrant, since the garbage collector may end a hold at any moment.
        self._lock = threading.RLock()
        self._crew: Crew | None = None
        self._holders = 0

    def acquire(self) -> None:
        with self._lock:
            self._holders += 1

    def release(self) -> Crew | None:
        """The last holder dismisses the workers, and gets their crew to wait for, if it can wait."""
        with self._lock:
            self._holders -= 1
            if self._holders or (crew := self._crew) is None:
                return None
            self._crew = None
        crew.dismiss()
        return crew

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        self.acquire()
        try:
            yield
        finally:
            if (crew := self.release()) is not None:
                with trio.CancelScope(shield=True):
                    await _on_own_thread(crew.end)

    async def ask(self, about: str, method: str, *arguments: Any) -> Reply:
        """A worker's reply, whose CPU time is charged to the current stage. What it raised is raised."""
        with clue(lambda: crew.whereabouts(about) if (crew := self._crew) else ""):
            return await _on_own_thread(self._call, current_meter.get(), about, method, arguments)

    def _call(self, meter: Meter | None, about: str, method: str, arguments: tuple[Any, ...]) -> Reply:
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

    @asynccontextmanager
    async def attached(self, leaf: Any) -> AsyncIterator[Fetches]:
        """For a store: a leaf of the reader, open in the workers if they read it."""
        found = leaves(self.recipe.reader)
        place = next((place for place in self.recipe.read_leaves if found[place] is leaf), None)
        async with attached(leaf) if place is None else self.held() as here:
            yield here or _Remote(self, place, reads_batches(leaf))


class _Remote:
    def __init__(self, pool: Pool, place: int | None, by_batch: bool) -> None:
        self._pool, self._place, self._by_batch = pool, place, by_batch

    async def fetch(self, calls: list[Indices], knob: object, persistence: object) -> list[Rows]:
        return [await (self._fetch if self._by_batch else self._spread)(indices) for indices in calls]

    async def _spread(self, indices: Indices) -> Rows:
        shares = np.array_split(indices, min(len(indices), self._pool.count))
        answers = await gather([partial(self._fetch, share) for share in shares])
        return whole_samples([sample for rows in answers for sample in rows.columns["samples"]])

    async def _fetch(self, indices: Indices) -> Rows:
        about = f"{len(indices):,} samples for the store, the first of which is {indices[0]}"
        rows: Rows = (await self._pool.ask(about, "fetch", self._place, indices)).value
        return rows


async def _on_own_thread(function: Callable[..., T], *args: Any) -> T:
    """When cancelled it returns at once, and the result is dropped."""
    return await trio.to_thread.run_sync(
        function, *args, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
    )


def leaves_for_workers(reader: Any, *, stored: bool) -> list[int]:
    """The places, among the reader's leaves, of those that workers would read."""
    found = leaves(reader)
    waiting = [leaf for leaf in found if _needs_a_loop(leaf)]
    own = [place for place, x in enumerate(found) if not (isinstance(x, Reader) or _needs_a_loop(x))]
    if stored or not own:
        return own
    if waiting:
        raise ValueError(
            f"{type(waiting[0]).__name__} is async and must be read in this process, but it is joined with "
            f"{type(found[own[0]]).__name__}, which would be read in worker processes. Pass "
            "store=DataStore(), which reads each by itself, or leave out processes=."
        )
    return list(range(len(found)))


def _needs_a_loop(leaf: Any) -> bool:
    return reads_async(leaf) or isinstance(leaf, AbstractAsyncContextManager)
