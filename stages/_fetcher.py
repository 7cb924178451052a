"""The actor that holds a reader open and calls it.

Loaders over the same reader, such as those of a split, share one fetcher on each Trio loop. So the reader is
entered once, is left when the last of them stops, and is never called twice at once if it forbids that.
"""

import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import trio

from ..pipeline._tasks import Life, is_async, sole_error
from ..pipeline._threads import Threads, inline_executor
from ..store._samples._amplification import Amplification
from ._columns import Indices
from ._lanes import Lanes, Request, read_on_threads
from ._reader import Reader, chunks_of, name_of
from ._rows import Rows, checked_rows, read_batch, reads_batches, whole_samples

#: Reading this many samples in vain is not yet worth a warning.
_GRACE = 50_000
_REMEDY = (
    "Pass store=DataStore() with enough memory or a spill folder; or, for data larger than those, "
    "order=ByChunk()."
)

_open = trio.lowlevel.RunVar[dict[object, "Fetcher"]]("fetchers")


def reads_async(reader: Any) -> bool:
    return is_async(reader.read if reads_batches(reader) else reader.__getitem__)


@asynccontextmanager
async def attached(reader: Any, workers: int) -> AsyncIterator["Fetcher"]:
    """The reader's fetcher, which makes at least `workers` calls at once if the reader allows it."""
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
        fetcher.allow(workers)
        yield fetcher
    finally:
        fetcher.users -= 1
        if not fetcher.users:
            await fetcher.stop()


async def _keep(fetchers: dict[object, "Fetcher"], key: object) -> None:
    await fetchers[key].act()
    fetchers.pop(key).ended.set()


class Fetcher:
    def __init__(self, reader: Any) -> None:
        self.reader = reader
        self.users = 0
        self.ended = trio.Event()
        self._life = Life(reader, "read", 1)
        self._is_async = reads_async(reader)
        self._limiter = trio.CapacityLimiter(1)
        self._ready = trio.Event()
        self._error: BaseException | None = None
        self._error_seen = False
        self._fetches: set[trio.CancelScope] = set()
        chunks = chunks_of(reader) if getattr(reader, "_whole_chunks", True) else None
        self._chunk_bounds = None if chunks is None else np.append(chunks, len(reader))
        self._amplification = Amplification(name_of(reader), _GRACE, _REMEDY)

    def allow(self, workers: int) -> None:
        if getattr(self.reader, "thread_safe", True) or self._is_async:
            self._limiter.total_tokens = max(self._limiter.total_tokens, workers)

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
        threads.limiter = self._limiter
        self._threads = threads
        async with trio.open_nursery() as nursery:
            self._lanes = Lanes(self.reader, nursery)
            self._ready.set()
            await trio.sleep_forever()

    async def stop(self) -> None:
        self._life.stop()
        with trio.CancelScope(shield=True):
            await self.ended.wait()
        if self._error is not None and not self._error_seen:
            raise self._error

    async def fetch(self, indices: Indices) -> Rows:
        """The rows at `indices`. What the reader raises comes out with a note that names the sample."""
        if not self._ready.is_set():
            await self._ready.wait()
        if (bounds := self._chunk_bounds) is not None:
            ends = np.unique(bounds.searchsorted(indices, side="right"))
            self._amplification.add(read=int((bounds[ends] - bounds[ends - 1]).sum()), used=len(indices))
        if self._error is None:
            with trio.CancelScope() as scope:
                self._fetches.add(scope)
                try:
                    return await (self._by_batch if reads_batches(self.reader) else self._by_sample)(indices)
                finally:
                    self._fetches.remove(scope)
        self._error_seen = True
        raise self._error or RuntimeError(f"the reader {type(self.reader).__name__} has been closed")

    async def _by_sample(self, indices: Indices) -> Rows:
        request = Request(indices.tolist())
        workers = int(self._limiter.total_tokens)
        if self._is_async:
            await self._lanes.read(request, workers)
        else:
            await read_on_threads(self.reader, request, self._threads, workers)
        if request.failure is not None:
            index, error = request.failure
            self._name_sample(error, index)
            raise error
        return whole_samples(request.samples)

    async def _by_batch(self, indices: Indices) -> Rows:
        try:
            return await self._read(indices)
        except Exception as error:
            if (index := await self._find_culprit(indices, type(error))) is not None:
                self._name_sample(error, index)
            raise

    async def _read(self, indices: Indices) -> Rows:
        if not self._is_async:
            return await self._threads.run(read_batch, self.reader, indices)
        async with self._limiter:
            return checked_rows(self.reader, await self.reader.read(indices.copy()), len(indices))

    async def _find_culprit(self, indices: Indices, kind: type[Exception]) -> int | None:
        """The first of `indices` that fails in the same way alone, found by halving."""
        while len(indices) > 1:
            for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
                try:
                    await self._read(half)
                except Exception as error:
                    if isinstance(error, kind):
                        indices = half
                        break
            else:
                return None
        return int(indices[0])

    def _name_sample(self, error: BaseException, index: int) -> None:
        place = self.reader._locate(index) if isinstance(self.reader, Reader) else None
        error.add_note(f"while reading sample {index} ({place or type(self.reader).__name__})")
