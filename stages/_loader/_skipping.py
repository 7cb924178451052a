"""The read and transform stages of a loader that leaves out unreadable samples, a batch at a time."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...pipeline._internal import Threads, is_async
from .._data._batch import Delivery
from .._data._parcel import Parcel
from .._data._unreadable import Skipped, UndecodableSample, fault_of
from .._orders import Timeline
from .._transfer import Route
from ._cursor import too_many
from ._indexed import IndexedSource
from ._options import Options
from ._schedule import Position

#: Opens a stage for a run, and yields its work.
Opener = Callable[[Route | None], AbstractAsyncContextManager[Any]]
Read = Callable[[Parcel], Awaitable[Parcel]]
Transform = Callable[[Parcel], Awaitable[list[Delivery]]]


class Skipping:
    """A sample that has failed once stays out, and is not read again."""

    def __init__(self, source: IndexedSource, options: Options, read: Opener, transform: Opener) -> None:
        self._limit, self._threads = options.skip_bad, options.workers.most_transforms
        self._source, self._faults = source, source.cursor.faults
        self._read, self._transform = read, transform

    @asynccontextmanager
    async def reading(self, route: Route | None) -> AsyncIterator[Read]:
        async with self._read(route) as read:
            yield partial(self._read_good, read)

    @asynccontextmanager
    async def transforming(self, route: Route | None) -> AsyncIterator[Transform]:
        async with (
            self.reading(route) as read,
            self._transform(route) as work,
            Threads("transform", self._threads) as threads,
        ):
            yield partial(self._transform_good, read, work if is_async(work) else partial(threads.run, work))

    async def try_out(self, position: Position, timeline: Timeline) -> list[Skipped]:
        """The samples that this rank would leave out of a batch."""
        parcel = self._source.schedule.following(timeline).parcel(position, 1)
        async with self.reading(None) as read, self.transforming(None) as transform:
            return (await transform(await read(parcel)))[0].skipped

    async def _read_good(self, read: Read, parcel: Parcel) -> Parcel:
        while True:
            parcel = self._without_faulty(parcel)
            try:
                return await read(replace(parcel))
            except Exception:
                if not await self._find_faults(read, parcel):
                    # No sample fails alone, so the trouble has passed or is not theirs.
                    return await read(replace(parcel))

    async def _transform_good(self, read: Read, transform: Transform, parcel: Parcel) -> list[Delivery]:
        while True:
            try:
                return await transform(parcel)
            except UndecodableSample as error:
                self._faults[error.index] = error.fault
            # The transforms may have changed the other rows by now.
            parcel = await read(parcel)

    async def _find_faults(self, read: Read, parcel: Parcel) -> bool:
        """Halve the rows until each failure is down to one sample."""
        found, count = False, len(parcel.indices)
        for rows in [np.arange(count)] if count == 1 else np.array_split(np.arange(count), 2):
            try:
                await read(half := _only(parcel, rows))
            except Exception as error:
                if len(rows) > 1:
                    found |= await self._find_faults(read, half)
                elif (fault := fault_of(error)) is None:
                    raise
                else:
                    self._faults[int(half.indices[0])], found = fault, True
        return found

    def _without_faulty(self, parcel: Parcel) -> Parcel:
        faults = [self._faults.get(index) for index in parcel.indices.tolist()]
        if not any(faults):
            return parcel
        if not parcel.stand_ins[0]:
            pairs = zip(parcel.indices.tolist(), faults, strict=True)
            parcel = replace(parcel, skipped=parcel.skipped + [Skipped(*pair) for pair in pairs if pair[1]])  # type: ignore[arg-type]
        good = np.flatnonzero([fault is None for fault in faults])
        return _only(parcel, good) if len(good) else self._standing_in(parcel)

    def _standing_in(self, parcel: Parcel) -> Parcel:
        """With no sample left, the next readable one gives the empty batch its shapes."""
        first, samples = int(parcel.indices[0]), len(self._source.reader)
        for distance in range(1, min(samples, self._limit + 1)):
            if (index := (first + distance) % samples) not in self._faults:
                return replace(_only(parcel, np.arange(1)), indices=np.array([index]), stand_ins=[True])
        if samples <= self._limit:
            raise ValueError(f"no sample can be read. For one, sample {first} {self._faults[first]}")
        raise too_many(self._limit, Skipped(first, self._faults[first]))


def _only(parcel: Parcel, rows: np.ndarray) -> Parcel:
    return replace(
        parcel,
        bounds=[0, len(rows)],
        positions=parcel.positions[rows],
        indices=parcel.indices[rows],
        columns={},
    )
