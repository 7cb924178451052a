"""Going over a rank's chunks, and taking from each the rows of all the coming steps that have memory.

A batch wants a few rows of very many chunks. This turns that round: one read serves many batches. It only
ever saves work, since whoever asks reads in the plain way what is not there, and meets any error then.
"""

import weakref
from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import trio

from ...pipeline._internal import Meter, background, current_meter
from ._amplification import Debt, current_debt
from ._overflow import Tenant
from ._records import Indices, Records, copy_soon
from ._stretches import Agenda, Bin, Key, Stretch

#: The most that one step decodes, passes over on the disk, and gathers, unless a single chunk is larger.
_DECODED_AT_ONCE, _PASSED_AT_ONCE, _GATHERED_AT_ONCE = 16 * 2**20, 128 * 2**20, 8 * 2**20
#: After so many failures in a row, the trouble is not one chunk's, and a batch should report it.
_MOST_FAILURES = 8


class _Claim(NamedTuple):
    bin: Bin
    rows: Indices
    indices: Indices


class Passes:
    """`read` gives records that lie one after another, with their rows rising."""

    def __init__(
        self,
        tenant: Tenant,
        agenda: Agenda,
        read: Callable[[Indices], Awaitable[list[Records]]],
    ) -> None:
        self._source, self._ownership, self._shelves = tenant.source, tenant.ownership, tenant.shelves
        self._tenant, self._agenda = tenant, agenda
        self._read = weakref.WeakMethod(read)  # of the cache, which holds this
        self._stretches: dict[Key, Stretch] = {}
        #: Keys that were withdrawn before they arrived.
        self._overtaken: set[Key] = set()
        self._workers = self._failures = self.chunks_read = 0
        self._steps: set[trio.Event] = set()
        self._debt = Debt()
        #: The runs that have the reader open. Other ranks' count as one, for good.
        self.users = int(self._ownership.size > 1)
        #: The read stage of this rank's latest run, which is charged for the work.
        self.meter: Meter | None = None

    @property
    def nbytes(self) -> int:
        return sum(bin.nbytes for stretch in list(self._stretches.values()) if (bin := stretch.bin))

    async def announce(self, key: Key, indices: Indices, record_bytes: int) -> None:
        stretch = await copy_soon(8 * indices.nbytes, Stretch, indices, self._ownership, record_bytes)
        if key in self._overtaken:
            self._overtaken.remove(key)
        else:
            self._stretches[key] = stretch
            self._agenda.add(key, stretch)

    def withdraw(self, key: Key) -> None:
        if (stretch := self._stretches.pop(key, None)) is None:
            self._overtaken.add(key)
            return
        self._agenda.remove(stretch)
        if stretch.bin is not None:
            stretch.bin.complete.set()

    async def clear(self) -> None:
        for key in list(self._stretches):
            self.withdraw(key)

    async def get(self, key: Key, indices: Indices) -> list[Records]:
        """Those of their records that were announced under `key`, and could be read."""
        if (stretch := self._stretches.get(key)) is None:
            return []
        self._agenda.reach(stretch)
        self._wake()
        bin = stretch.bin
        assert bin is not None
        await bin.complete.wait()
        self._failures = 0
        if self.meter is not None:
            self.meter.decoded += self._debt.settle(len(indices))
        return await copy_soon(8 * indices.nbytes, bin.get, indices)

    async def settle(self) -> None:
        """Wait for the steps under way."""
        for step in list(self._steps):
            await step.wait()

    def _wake(self) -> None:
        if self._most_urgent() is not None:
            for _ in range(self._source.calls - self._workers):
                self._workers += 1
                background.submit(self._work)

    def _most_urgent(self) -> Stretch | None:
        """The stretch to read for, if it is time to read.

        Reading late lets more stretches share a chunk, and reading evenly keeps the loop from waiting. So
        each stretch may lack one step more than would be left, were a pass spread from when it got its
        memory to one stretch before it is needed.
        """
        for stretch in self._stretches.values():
            self._agenda.revise(stretch, self._tenant.record_bytes)
        self._agenda.allot()
        open_ = [(x, x.bin) for x in self._stretches.values() if x.bin and x.bin.chunks_left]
        if not open_ or not self.users:
            return None
        nearest = min(open_, key=lambda pair: pair[0].distance)[0]
        step, units = self._chunks_at_once(nearest), self._ownership.units
        late = nearest.distance <= 1 or any(
            (bin.chunks_left - step) * (bin.first_distance - 1) > units * (x.distance - 1) for x, bin in open_
        )
        return nearest if late else None

    async def _work(self) -> None:
        current_debt.set(self._debt)
        try:
            while (stretch := self._most_urgent()) is not None and stretch.bin is not None:
                current_meter.set(self.meter)
                await self._step(stretch.bin.next_chunks(self._chunks_at_once(stretch)))
        finally:
            self._workers -= 1

    def _chunks_at_once(self, stretch: Stretch) -> int:
        chunk_bytes = stretch.record_bytes * self._ownership.samples // self._ownership.units
        gathered = min(chunk_bytes, 1 + self._shelves.budget.limit // len(stretch.chunks))
        read = (_DECODED_AT_ONCE if self._shelves.full else _PASSED_AT_ONCE) // chunk_bytes
        return max(1, min(read, _GATHERED_AT_ONCE // gathered, len(stretch.chunks) // self._source.calls))

    async def _step(self, chunks: Indices) -> None:
        claims = [
            _Claim(bin, rows, stretch.indices[rows])
            for stretch in self._stretches.values()
            if (bin := stretch.bin) and bin.chunks_left and len(rows := bin.claim(chunks))
        ]
        self._steps.add(done := trio.Event())
        try:
            if not await self._serve(claims) and len(chunks) > 1:
                # One bad chunk must not spoil its neighbours.
                for chunk in chunks:
                    inside = [self._ownership.unit_of(claim.indices) == chunk for claim in claims]
                    await self._serve(
                        [_Claim(x.bin, x.rows[m], x.indices[m]) for x, m in zip(claims, inside, strict=True)]
                    )
        finally:
            for claim in claims:
                claim.bin.end(len(claim.rows))
            self.chunks_read += len(chunks)
            self._steps.remove(done)
            done.set()

    async def _serve(self, claims: list[_Claim]) -> bool:
        await trio.lowlevel.checkpoint()
        if self._failures >= _MOST_FAILURES or not self.users or (read := self._read()) is None:
            return True
        try:
            self._share_out(await read(np.concatenate([claim.indices for claim in claims])), claims)
        except trio.Cancelled:
            raise
        except BaseException:
            self._failures += 1
            return False
        self._failures = 0
        return True

    def _share_out(self, found: list[Records], claims: list[_Claim]) -> None:
        firsts = np.cumsum([0, *(len(claim.rows) for claim in claims)])
        self._debt.waiting += int(firsts[-1])
        for records in found:
            cuts = pairwise(records.rows.searchsorted(firsts).tolist())
            for claim, first, (start, end) in zip(claims, firsts.tolist(), cuts, strict=False):
                if start < end:
                    some = records.pick(slice(start, end))
                    claim.bin.put(claim.rows[some.rows - first], some)
