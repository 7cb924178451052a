"""Reading each of a rank's own samples into its shelves once, however many ask for it."""

import logging
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import trio

from ...pipeline._internal import Meter, background, current_meter
from ._overflow import Tenant
from ._records import Indices
from ._tiers import untouched

_log = logging.getLogger("headrace.store")

_IDLE, _UNREADABLE = 0, -1


@dataclass(eq=False)
class _Fill:
    """One read. It belongs to the store, so it is kept even if the loader that caused it stops."""

    units: Indices
    #: Whether its units share a call only to save time.
    shared: bool
    done: trio.Event = field(default_factory=trio.Event)
    #: The stage that caused it, which is charged for it.
    meter: Meter | None = field(default_factory=current_meter.get)
    waiters: int = 0
    error: BaseException | None = None


class Filling:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant, source, ownership = tenant, tenant.source, tenant.ownership
        self._source, self._ownership, self._shelves = source, ownership, tenant.shelves
        #: For each own unit: the number of the fill that is reading it, or one of the two states.
        self._state = untouched(8 * ownership.units, huge=False).view(np.int64)
        self._fills: dict[int, _Fill] = {}
        self._numbers = count(1)
        # Chunks can be far larger than the batch that asks for them, so only a few are in flight.
        self._limiter = trio.CapacityLimiter(float("inf") if source.chunks is None else source.calls)
        self._read_together = source.read_together
        self._cannot_keep: OSError | None = None
        self.units_read = 0

    def missing(self, indices: Indices) -> Indices:
        return indices[~self._shelves.hold(indices)]

    async def fill(self, indices: Indices) -> int:
        """Shelve these own samples, as far as they fit and can be read. Returns how many were missing."""
        missing = self.missing(indices)
        if not len(missing) or self._shelves.full:
            return len(missing)
        units = np.unique(self._ownership.unit_of(missing))
        states = self._state[units // self._ownership.size]
        joined = [self._fills[number] for number in np.unique(states[states > 0]).tolist()]
        started = [self._start(group) for group in self._in_groups(units[states == _IDLE], len(missing))]
        for fill in joined + started:
            fill.waiters += 1
        try:
            for fill in joined + started:
                await fill.done.wait()
        finally:
            for fill in joined + started:
                fill.waiters -= 1
        if error := self._cannot_keep or next((fill.error for fill in started if fill.error), None):
            raise error
        return len(missing)

    async def settle(self) -> None:
        """Wait for the reads under way."""
        for fill in list(self._fills.values()):
            await fill.done.wait()

    def _in_groups(self, units: Indices, wanted: int) -> list[Indices]:
        """Groups of about as many samples as are wanted, or as are worth a call, or of one chunk."""
        if not len(units):
            return []
        sizes = self._ownership.sizes_of(units)
        # Reading chunks together must leave work for every call.
        size = max(wanted, min(self._read_together, int(sizes.sum()) // self._source.calls))
        _, firsts = np.unique((sizes.cumsum() - sizes) // size, return_index=True)
        return np.split(units, firsts[1:])

    def _start(self, units: Indices) -> _Fill:
        number = next(self._numbers)
        self._fills[number] = _Fill(units, shared=len(units) > 1 and self._read_together > 0)
        self._state[units // self._ownership.size] = number
        background.submit(self._run, number)
        return self._fills[number]

    async def _run(self, number: int) -> None:
        fill, state = self._fills[number], _IDLE
        current_meter.set(fill.meter)
        if self._source.chunks is not None:
            self._limiter.total_tokens = self._source.calls
        try:
            async with self._limiter:
                if fill.waiters and not self._shelves.full:
                    await self._read(fill.units)
        except trio.Cancelled:
            raise
        except BaseException as error:
            if self._source.chunks is None or error is self._cannot_keep or not isinstance(error, Exception):
                fill.error = error
            elif fill.shared:
                self._read_together = 0  # One bad chunk must not keep its neighbours off the shelves.
            else:
                # The sample at fault may be one that no loader wants.
                state = _UNREADABLE
                _log.info("A chunk of %s failed (%r); reading it as it is needed.", self._source.name, error)
        finally:
            self._state[fill.units // self._ownership.size] = state
            del self._fills[number]
            fill.done.set()

    async def _read(self, units: Indices) -> None:
        indices = self.missing(whole := self._ownership.indices_of(units))
        if not len(indices):
            return
        records = await self._tenant.read(indices)
        self.units_read += len(units)
        chunks = units if self._source.chunks is not None and len(indices) == len(whole) else None
        try:
            await self._shelves.keep(indices, records, chunks)
        except OSError as error:
            self._cannot_keep = error
            raise
