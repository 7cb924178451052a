"""The actor that holds a reader open and calls it.

Loaders over the same reader, such as those of a split, share one fetcher on each Trio loop. So the reader is
entered once, is left when the last of them stops, and is never called twice at once if it forbids that.
"""

import contextvars
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import trio

from ...pipeline._internal import Knob, Life, Threads, clue, current_meter, inline_executor, sole_error
from ...store._internal import Amplification
from .._data._columns import Indices
from .._data._reader import Reader, chunks_of, name_of
from .._data._rows import (
    Rows,
    checked_rows,
    read_batch,
    read_sample,
    reads_async,
    reads_batches,
    whole_samples,
)
from .._data._unreadable import blame
from ._lanes import Lanes, Request, TaskLanes, ThreadLanes
from ._persistence import ONCE, InTurn, NeverBegun, Persistence, name_samples, on_thread

#: Reading this many samples in vain is not yet worth a warning.
_GRACE = 50_000
_REMEDY = (
    "Pass store=DataStore() with enough memory or a spill folder; or, for data larger than those, "
    "order=ByChunk()."
)

#: How many calls are made at once, and with what time-out and retries.
_Manner = tuple[Knob, Persistence]

_open = trio.lowlevel.RunVar[dict[object, "Fetcher"]]("fetchers")


def one_at_a_time(reader: Any) -> bool:
    return not getattr(reader, "thread_safe", True) and not reads_async(reader)


@asynccontextmanager
async def attached(reader: Any) -> AsyncIterator["Fetcher"]:
    """The reader's fetcher."""
    fetchers = _open.get({})
    _open.set(fetchers)
    key = (id(reader), inline_executor.get())
    while key in fetchers and not fetchers[key].users:
        await fetchers[key].ended.wait()
    if key not in fetchers:
        fetchers[key] = Fetcher(reader)
        trio.lowlevel.spawn_system_task(_keep, fetchers, key, context=contextvars.copy_context())
    fetcher = fetchers[key]
    fetcher.users += 1
    try:
        yield fetcher
    finally:
        fetcher.users -= 1
        if not fetcher.users:
            await fetcher.stop()


async def _keep(fetchers: dict[object, "Fetcher"], key: object) -> None:
    current_meter.set(None)  # the reader outlives the stage that opened it
    await fetchers[key].act()
    fetchers.pop(key).ended.set()


class Fetcher:
    def __init__(self, reader: Any) -> None:
        self.reader = reader
        self.users = 0
        self.ended = trio.Event()
        self._life = Life(reader, "read", 1)
        self._is_async = reads_async(reader)
        self._lanes: dict[_Manner, Lanes] = {}
        self._ready = trio.Event()
        self._error: BaseException | None = None
        self._error_seen = False
        self._fetches: set[trio.CancelScope] = set()
        chunks = chunks_of(reader) if not isinstance(reader, Reader) or reader.whole_chunks else None
        self._chunk_bounds = None if chunks is None else np.append(chunks, len(reader))
        self._amplification = Amplification(name_of(reader), _GRACE, _REMEDY)

    async def act(self) -> None:
        try:
            await self._life.live(self._serve)
        except BaseException as error:
            self._error = sole_error(error)
            self._error.add_note(f"while opening or closing the reader {type(self.reader).__name__}")
        self._ready.set()
        for fetch in self._fetches:
            fetch.cancel()

    async def _serve(self, threads: Threads) -> None:
        if not one_at_a_time(self.reader):
            threads.limiter.total_tokens = math.inf  # the lanes keep the count
        self._threads = threads
        async with trio.open_nursery() as self._nursery:
            self._in_turn = InTurn(self._nursery)
            self._ready.set()
            await trio.sleep_forever()

    async def stop(self) -> None:
        self._life.stop()
        with trio.CancelScope(shield=True):
            await self.ended.wait()
        if self._error is not None and not self._error_seen:
            raise self._error

    async def fetch(self, calls: list[Indices], knob: Knob, persistence: Persistence = ONCE) -> list[Rows]:
        """The rows for each array of indices. What the reader raises has a note that names the sample.

        All fetches with the same `knob` together make as many calls at once as it says.
        """
        if not self._ready.is_set():
            await self._ready.wait()
        if (bounds := self._chunk_bounds) is not None:
            for indices in calls:
                ends = np.unique(bounds.searchsorted(indices, side="right"))
                self._amplification.add(read=int((bounds[ends] - bounds[ends - 1]).sum()), used=len(indices))
        if self._error is None:
            with trio.CancelScope() as scope:
                self._fetches.add(scope)
                try:
                    fetch = self._by_batch if reads_batches(self.reader) else self._by_sample
                    return await fetch(calls, (knob, persistence))
                finally:
                    self._fetches.remove(scope)
        self._error_seen = True
        raise self._error or RuntimeError(f"the reader {type(self.reader).__name__} has been closed")

    async def _by_sample(self, calls: list[Indices], manner: _Manner) -> list[Rows]:
        request = await self._call_with_each(np.concatenate(calls).tolist(), manner)
        if request.failure is not None:
            index, error = request.failure
            self._name_sample(error, index)
            raise error
        samples = iter(request.results)
        return [whole_samples(list(islice(samples, len(indices)))) for indices in calls]

    async def _by_batch(self, calls: list[Indices], manner: _Manner) -> list[Rows]:
        request = await self._call_with_each(calls, manner)
        if request.failure is not None:
            indices, error = request.failure
            if (index := await self._find_culprit(indices, type(error), manner)) is not None:
                self._name_sample(error, index)
            raise error
        return request.results

    async def _call_with_each(self, arguments: list[Any], manner: _Manner) -> Request:
        if manner not in self._lanes:
            self._lanes[manner] = self._new_lanes(*manner)
        request = Request(arguments)
        with clue(partial(self._describe, request)):
            await self._lanes[manner].serve(request)
        return request

    def _describe(self, request: Request) -> str:
        under_way = request.under_way()
        return f"{name_of(self.reader)} is reading {name_samples(np.hstack(under_way))}" if under_way else ""

    def _new_lanes(self, knob: Knob, persistence: Persistence) -> Lanes:
        if self._is_async:
            # The sample's own coroutine is awaited directly: at this rate, each frame counts.
            call = self._await_batch if reads_batches(self.reader) else self.reader.__getitem__
        else:
            plain = partial(read_batch if reads_batches(self.reader) else read_sample, self.reader)
            if persistence == ONCE:
                return ThreadLanes(plain, knob, self._nursery, self._threads)
            call = partial(on_thread, self._threads, knob, plain)
        if persistence != ONCE:
            name = name_of(self.reader)
            attempt = partial(persistence.attempt, call, name)
            if one_at_a_time(self.reader):
                attempt = partial(self._in_turn.attempt, call, persistence, name)
            call = partial(persistence.repeat, attempt, name)
        return TaskLanes(call, knob, self._nursery)

    async def _await_batch(self, indices: Indices) -> Rows:
        return checked_rows(self.reader, await self.reader.read(indices.copy()), len(indices))

    async def _find_culprit(self, indices: Indices, kind: type[BaseException], manner: _Manner) -> int | None:
        """The first of `indices` that fails in the same way alone, found by halving."""
        knob, persistence = manner
        if persistence.timeout and issubclass(kind, TimeoutError) and len(indices) > 1:
            return None  # each halving would take a whole time-out
        while len(indices) > 1:
            for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
                failure = (
                    await self._call_with_each([half], (knob, replace(persistence, retries=0)))
                ).failure
                if failure is not None and isinstance(failure[1], kind):
                    indices = half
                    break
            else:
                return None
        return int(indices[0])

    def _name_sample(self, error: BaseException, index: int) -> None:
        if isinstance(error, NeverBegun):
            return
        place = self.reader.locate(index) if isinstance(self.reader, Reader) else None
        blame(error, index, place or type(self.reader).__name__)
