"""Telling the store which rows a run will fetch, where the data does not fit in its memory.

An epoch is cut into stretches of steps. Each parcel carries its stretch's ticket, and the stretch's memory is
freed when the last parcel has given that up.
"""

import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import numpy as np

from ...pipeline._internal import GATE, Threads, background
from ...store._internal import ROW_OVERHEAD, STRETCHES, Cache, Key, Ticket
from .._data._columns import Indices
from .._data._parcel import Parcel
from .._fetching._pace import Pace
from .._fetching._stores import has_one_size
from .._views._view import leaves, plan_reads
from ._schedule import Position, Schedule

#: The rows that a stretch takes from each reader's cache.
Wanted = dict[Cache, Indices]

_SAMPLES_AT_ONCE = 2**14
#: Smaller stretches cost more in hops than they save in passes over a disk.
_WORTH_A_STRETCH = 8 * 2**20
_runs = itertools.count()


class Lookahead:
    """For one run. `caches` are those that can gather rows, by their leaf's `id`.

    `foresee` gets the first stretches' rows and the steps that they cover, before any is read.
    """

    def __init__(
        self,
        reader: Any,
        schedule: Schedule,
        caches: Mapping[int, Cache],
        foresee: Callable[[list[Wanted], int], None] | None,
    ) -> None:
        self._reader, self._schedule, self._caches, self._foresee = reader, schedule, caches, foresee
        self._keys = (Key(schedule.rank, run, n) for run in [next(_runs)] for n in itertools.count())
        #: The step at which each ends, and its size, from that of the latest parcel on.
        self._coming: deque[tuple[int, int, Ticket]] = deque()
        self._tickets: weakref.WeakSet[Ticket] = weakref.WeakSet()
        self._step_bytes = 0

    async def parcels(self, start: Position, pace: Pace, *, gated: bool) -> AsyncIterator[Any]:
        """The schedule's parcels, cut so that each lies in one stretch."""
        async with Threads("order", 1) as thread:
            await self._prepare(start, thread)
            # Prefetching for an epoch that may never come would take a pass, and other loaders' memory.
            parcels: Any = self._schedule.parcels(start, pace, gated=gated or self._gathers)
            try:
                async with aclosing(parcels):
                    async for parcel in parcels:
                        if parcel is GATE or not self._gathers:
                            yield parcel
                            continue
                        done, count = 0, len(parcel.global_sizes)
                        while done < count:
                            await self._announce_from(Position(parcel.epoch, parcel.step + done), thread)
                            first, done = done, min(count, self._coming[0][0] - parcel.step)
                            yield self._ticketed(parcel.part(first, done))
            finally:
                for ticket in list(self._tickets):
                    ticket.close()

    @property
    def _gathers(self) -> bool:
        return any(cache.gathered_bytes for cache in self._caches.values())

    async def _prepare(self, start: Position, thread: Threads) -> None:
        """Let the store decide now whether to gather. Only a read shows the size of some samples."""
        vague = {id(x) for x in leaves(self._reader) if not has_one_size(x)} & self._caches.keys()
        if unknown := {leaf for leaf in vague if not self._caches[leaf].tenant.samples_measured}:
            for leaf, indices in await thread.run(self._reads, start, 1):
                if id(leaf) in unknown:
                    with suppress(Exception):  # the read stage meets it again
                        await background.call(self._caches[id(leaf)].fetch_own, indices[:1])
                        await background.call(self._caches[id(leaf)].fetch_others, indices[:1])
        for household in {cache.household for cache in self._caches.values()}:
            await background.call(household.arrange)

    def _ticketed(self, parcel: Parcel) -> Parcel:
        end, _, parcel.ticket = self._coming[0]
        if parcel.step + len(parcel.global_sizes) == end:
            self._coming.popleft()
        return parcel

    async def _announce_from(self, start: Position, thread: Threads) -> None:
        step, seen = self._coming[-1][0] if self._coming else start.step, []
        room = max(1, min(cache.household.budget.unshelved for cache in self._caches.values()))
        steps = self._schedule.steps_in(start.epoch)
        size = room // STRETCHES
        if not any(cache.shelves.full for cache in self._caches.values()):
            size = max(size, min(3 * size, _WORTH_A_STRETCH))
        while step < steps and sum(nbytes for _, nbytes, _ in self._coming) < room:
            first = Position(start.epoch, step)
            step, nbytes, wanted = await self._stretch_from(first, size, thread)
            self._tickets.add(ticket := Ticket(next(self._keys), list(wanted)))
            self._coming.append((step, nbytes, ticket))
            for cache, indices in wanted.items():
                await background.call(cache.announce, ticket.key, indices)
            seen += [wanted] if self._foresee else []
        if self._foresee is not None:
            foresee, self._foresee = self._foresee, None
            await thread.run(foresee, seen, step - start.step)

    async def _stretch_from(self, start: Position, room: int, thread: Threads) -> tuple[int, int, Wanted]:
        """Where the stretch ends, its size, and its rows. It has one step at least."""
        parts: defaultdict[Cache, list[Indices]] = defaultdict(list)
        step, end, nbytes = start.step, self._schedule.end_of(start), 0
        fitting = max(1, room // self._step_bytes) if self._step_bytes else 1
        while (count := min(fitting, -(-_SAMPLES_AT_ONCE // self._schedule.share), end - step)) > 0:
            for leaf, indices in await thread.run(self._reads, Position(start.epoch, step), count):
                if (cache := self._caches.get(id(leaf))) and cache.gathered_bytes:
                    parts[cache].append(indices)
                    nbytes += len(indices) * (cache.gathered_bytes + ROW_OVERHEAD)
            step += count
            self._step_bytes = nbytes // (step - start.step)
            fitting = (room - nbytes) // self._step_bytes if self._step_bytes else step - start.step
        return step, nbytes, {cache: np.concatenate(indices) for cache, indices in parts.items()}

    def _reads(self, start: Position, count: int) -> list[tuple[Any, Indices]]:
        return plan_reads(self._reader, self._schedule.parcel(start, count).indices).reads
