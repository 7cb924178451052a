"""Where a loader runs the user's code: on worker processes, or on its loop's thread in their place.

Each run forks its own workers from the thread that takes its batches, so they see the dataset and
the script's settings as they are then. Draws are keyed in both places, so a call may go to either.
"""

import errno
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import trio

from ...pipeline._internal import (
    Consumer,
    Tuning,
    clue,
    consumer,
    current_meter,
    gather,
    hosted,
    inline_executor,
)
from .._data._columns import Indices
from .._data._rows import Rows, needs_entering, reads_batches, whole_samples
from .._data._turn import turn
from .._fetching._fetcher import Fetcher, Fetches, attached
from .._views._view import leaves
from ._crew import Crew, Death
from ._headcount import Headcount
from ._job import Job, Recipe
from ._pickling import Unsendable
from ._serve import Reply
from ._shelf import Status
from ._worker import LINES

T = TypeVar("T")

#: How often the count of workers is set by the speed of the loop.
_REVIEW_SECONDS = 1.0


class Pool:
    """What all of a loader's runs have in common."""

    def __init__(self, recipe: Recipe, headcount: Headcount) -> None:
        self.recipe, self.headcount = recipe, headcount
        #: Whether a worker has ever done what it was asked.
        self.proven = False
        self.tuning = Tuning([headcount.knob], automatic=False, width=lambda: LINES * headcount.knob.value)
        self._shifts: dict[object, Shift] = {}

    @asynccontextmanager
    async def shift(self, run: object | None) -> AsyncIterator["Shift"]:
        """The workers that a run's stages share. With None, those for work that no loop waits for."""
        if (shift := self._shifts.get(run)) is None:
            shift = self._shifts[run] = Shift(self, None if run is None else consumer.get())
        shift.users += 1
        try:
            yield shift
        finally:
            shift.users -= 1
            if not shift.users:
                del self._shifts[run]
                with trio.CancelScope(shield=True):
                    await shift.end()

    @asynccontextmanager
    async def attached(self, leaf: Any) -> AsyncIterator[Fetches]:
        """For a store: a leaf of the reader, open in the workers if they read it."""
        found = leaves(self.recipe.reader)
        place = next((place for place in self.recipe.read_leaves if found[place] is leaf), None)
        if place is None:
            async with attached(leaf) as fetcher:
                yield fetcher
        else:
            async with self.shift(None) as shift:
                yield _Remote(shift, place, reads_batches(leaf), self.headcount.count)


class Shift:
    """One run's calls. Its workers start with the first, since a store may have every sample already."""

    def __init__(self, pool: Pool, loop: Consumer | None) -> None:
        self.users = 0
        self._pool, self._loop = pool, loop
        self._crew, self._starting = Crew(pool.recipe), trio.Lock()
        self._job: Job | None = None
        #: Why workers cannot do the work, to follow "since".
        self._obstacle: str | None = None
        self._open_here: AsyncExitStack | None = None
        self._reviewed = time.perf_counter()

    async def ask(self, about: str, method: str, *arguments: Any) -> Reply:
        """The reply to a call of a `Job`'s method. What that raised is raised."""
        if await self._has_workers():
            try:
                return await self._ask_worker(about, method, arguments)
            except Exception as error:
                if (obstacle := self._obstacle_in(error)) is None:
                    raise
            # If it fails here too, the fault is not the worker's.
            reply = await self._ask_here(method, arguments)
            self._obstacle = self._obstacle or obstacle
            return reply
        return await self._ask_here(method, arguments)

    async def _has_workers(self) -> bool:
        headcount, crew = self._pool.headcount, self._crew
        await self._review()
        if len(crew.workers) < headcount.count and not self._obstacle:
            async with self._starting:
                if len(crew.workers) < headcount.count and not self._obstacle:
                    self._obstacle = await self._on_loops_thread(crew.grow, headcount.count)
        return bool(headcount.count) and not self._obstacle

    async def _review(self) -> None:
        if (
            self._loop
            and self._crew.workers
            and (now := time.perf_counter()) > self._reviewed + _REVIEW_SECONDS
        ):
            self._reviewed, headcount = now, self._pool.headcount
            if not headcount.is_fixed and (pace := self._loop.seconds_per_sample()) is not None:
                headcount.worker_bytes = await _on_own_thread(self._crew.workers[0].process.private_bytes)
                headcount.keep_up_with(pace)

    async def _ask_worker(self, about: str, method: str, arguments: tuple[Any, ...]) -> Reply:
        with clue(partial(self._crew.whereabouts, about)):
            reply = await _on_own_thread(self._crew.call, method, arguments, about)
        if (meter := current_meter.get()) is not None:
            meter.add_cpu(reply.cpu_seconds)
            meter.note(processes=len(self._crew.workers), obstacle=None)
        if reply.error is not None:
            raise reply.error
        self._pool.proven = True
        return reply

    def _obstacle_in(self, error: Exception) -> str | None:
        """What to blame, if an error may come from being in a worker and not from the sample."""
        pool = self._pool
        if isinstance(error, Unsendable):
            return str(error)
        if isinstance(error, Death):
            refused = error.aborted and "tensorstore" in sys.modules and not pool.proven
            return "a worker was aborted, as TensorStore does after a fork" if refused else None
        of_forks = "fork" in str(error).lower() or getattr(error, "errno", None) in (
            errno.EBADF,
            errno.ENOTSOCK,
        )
        first = not (pool.proven or pool.headcount.is_fixed or isinstance(error, TimeoutError))
        return f"in a worker it raised {error!r}" if of_forks or first else None

    async def _ask_here(self, method: str, arguments: tuple[Any, ...]) -> Reply:
        async with self._starting:
            if self._open_here is None:
                self._open_here = await self._enter_here()
        if (meter := current_meter.get()) is not None:
            meter.note(processes=0, obstacle=self._obstacle or "")
        return await self._on_loops_thread(self._call_here, method, arguments)

    async def _enter_here(self) -> AsyncExitStack:
        async with AsyncExitStack() as stack:
            inline_executor.set(self._loop.executor if self._loop else None)
            for leaf in filter(needs_entering, self._pool.recipe.leaves_read):
                host = await stack.enter_async_context(hosted(Fetcher(leaf)))
                await host.call(trio.lowlevel.checkpoint)
            return stack.pop_all()

    def _call_here(self, method: str, arguments: tuple[Any, ...]) -> Reply:
        with turn():
            recipe = self._pool.recipe
            job = self._job = self._job or Job(recipe, Status(), recipe.reach())
            with job.generators.borrowed(), _one_torch_thread():
                started = time.perf_counter()
                return Reply(job.call(method, arguments), None, time.perf_counter() - started, 0.0)

    async def _on_loops_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await (self._loop.call if self._loop else _on_own_thread)(function, *args)

    async def end(self) -> None:
        await _on_own_thread(self._crew.end)
        if self._open_here is not None:
            inline_executor.set(self._loop.executor if self._loop else None)
            await self._open_here.aclose()


class _Remote:
    def __init__(self, shift: Shift, place: int, by_batch: bool, workers: int) -> None:
        self._shift, self._place, self._by_batch, self._workers = shift, place, by_batch, workers

    async def fetch(self, calls: list[Indices], knob: object, persistence: object) -> list[Rows]:
        return [await (self._fetch if self._by_batch else self._spread)(indices) for indices in calls]

    async def _spread(self, indices: Indices) -> Rows:
        shares = np.array_split(indices, min(len(indices), self._workers))
        answers = await gather([partial(self._fetch, share) for share in shares])
        return whole_samples([sample for rows in answers for sample in rows.columns["samples"]])

    async def _fetch(self, indices: Indices) -> Rows:
        about = f"{len(indices):,} samples for the store, the first of which is {indices[0]}"
        rows: Rows = (await self._shift.ask(about, "fetch", self._place, indices)).value
        return rows


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """As in a worker, since the number of threads changes how large sums are rounded."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


async def _on_own_thread(function: Callable[..., T], *args: Any) -> T:
    """When cancelled it returns at once, and the result is dropped."""
    return await trio.to_thread.run_sync(
        function, *args, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
    )
