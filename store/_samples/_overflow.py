"""What a store does when its readers' samples do not fit in its memory, and what it says about that."""

import logging
import sys
import weakref
from collections.abc import Callable
from itertools import accumulate

import numpy as np
import trio

from ...pipeline._internal import Bar
from ._files import GAP
from ._ownership import Ownership
from ._records import Indices, Records, Source
from ._shelves import Shelves
from ._stretches import Agenda
from ._tiers import Budget

_log = logging.getLogger("headrace.store")

_BAR_DELAY, _BAR_PAUSE = 2.0, 0.2
#: A first pass that stands still for so many seconds has had all the chunks that are wanted for now.
_BAR_PATIENCE = 20.0


class Tenant:
    """One reader's needs. Once it `gathers`, its memory holds coming steps' rows and not a fixed part."""

    def __init__(self, source: Source, ownership: Ownership, shelves: Shelves, record_bytes: int) -> None:
        self.source, self.ownership, self.shelves = source, ownership, shelves
        #: The mean size of a record: as measured, or until then an estimate, which may be far too low.
        self.record_bytes = record_bytes
        self.samples_measured = self._bytes_measured = 0
        self.gathers = self.told = False
        #: Whether a rank has announced rows, so that it must gather whatever its own needs are.
        self.asked = False
        #: The chunks that its loaders can ask for, where that is known, and a rank's most samples in them.
        self._reached: Indices | None = np.empty(0, np.int64)
        self._most_samples = 0

    def expect(self, chunks: Indices | None) -> None:
        """A loader can ask for samples of these chunks, or with None of any."""
        ownership = self.ownership
        if chunks is None or self._reached is None:
            self._reached, self._most_samples = None, ownership.most_samples
        else:
            self._reached = chunks = np.union1d(self._reached, chunks)
            shares = np.bincount(chunks % ownership.size, ownership.sizes_of(chunks))
            self._most_samples = int(shares.max(initial=0))

    async def read(self, indices: Indices) -> Records:
        """Their records from the source, which are measured."""
        records = await self.source.read(indices)
        self.samples_measured += len(indices)
        self._bytes_measured += records.nbytes
        self.record_bytes = -(-self._bytes_measured // self.samples_measured)
        return records

    @property
    def expected(self) -> int:
        """The bytes of the records that can be asked for, on the rank with the most."""
        return self._most_samples * self.record_bytes

    @property
    def can_gather(self) -> bool:
        return self.source.chunks is not None and not self.shelves.per_host


class Household:
    """The readers that share one store's memory."""

    def __init__(self, limit: int) -> None:
        self.budget = Budget(limit)
        self.agenda = Agenda(self.budget)
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self._arranging = trio.Lock()

    @property
    def expected(self) -> int:
        return sum(tenant.expected for tenant in list(self.tenants))

    def leave(self, tenant: Tenant) -> None:
        self.tenants.discard(tenant)
        self.budget.gatherers.discard(tenant)

    def disk_share(self, tenant: Tenant) -> float:
        """The part of the data that the disk is expected to hold, if none stays in memory."""
        if (disk := tenant.shelves.disk) is None:
            return 0.0
        if tenant.shelves.full:
            return min(1.0, disk.used / max(1, tenant.expected))
        used = sum(other.shelves.used[1] for other in list(self.tenants))
        return min(1.0, (used + disk.room) / max(1, self.expected))

    async def arrange(self) -> None:
        """If some reader had better gather rows, clear the memory for that. The smallest readers may stay."""
        async with self._arranging:
            tenants = sorted(self.tenants, key=lambda tenant: tenant.expected)
            total, limit = self.expected, self.budget.limit
            if total <= limit and not any(x.shelves.overflowed or x.asked for x in tenants):
                return
            sums = accumulate(tenant.expected for tenant in tenants)
            large = [
                x
                for x, nbytes in zip(tenants, sums, strict=True)
                if (nbytes > limit // 8 or x.shelves.overflowed or x.asked) and not x.shelves.per_host
            ]
            if not any(x.gathers or self._should_gather(x, total, limit) for x in large):
                return
            for tenant in large:
                with trio.CancelScope(shield=True):
                    await tenant.shelves.vacate()
                if not tenant.gathers and self._should_gather(tenant, total, limit):
                    tenant.gathers = True
                    self.budget.gatherers.add(tenant)

    def _should_gather(self, tenant: Tenant, total: int, limit: int) -> bool:
        if tenant.asked or not tenant.can_gather:
            return tenant.asked
        on_disk = self.disk_share(tenant)
        in_memory = 0 if tenant.shelves.vacated else limit
        if tenant.source.whole_chunks and (tenant.shelves.full or on_disk * total + in_memory < total):
            return True
        # Where the rows that memory can hold lie close together, the disk is best read straight through.
        return on_disk > 0 and tenant.record_bytes * total < GAP * limit

    def tell(self, tenant: Tenant, rank: int) -> None:
        """Say once where the samples go that do not fit."""
        (memory, on_disk), disk = tenant.shelves.used, tenant.shelves.disk
        if tenant.told or not (on_disk or tenant.shelves.full):
            return
        for each in list(self.tenants):
            each.told = True
        limit = self.budget.limit
        if disk is not None and on_disk:
            amount = min(self.expected - (0 if tenant.gathers else limit), on_disk + disk.room)
            _log.log(
                logging.INFO if rank or disk.named else logging.WARNING,
                "%s does not fit in the store's %s of memory, so about %s %sgo to a nameless file in %s, "
                "until the job ends. DataStore(spill=...) chooses another folder, or none.",
                tenant.source.name,
                size_text(limit),
                size_text(max(amount, on_disk)),
                "a rank " * (tenant.ownership.size > 1),
                disk.folder,
            )
        elif not tenant.gathers:
            _log.warning(
                "The store is full at %s on rank %d, so the rest of %s is read again in each epoch. "
                "Give the DataStore more memory or a spill folder, or use more ranks.",
                size_text(memory),
                rank,
                tenant.source.name,
            )


def size_text(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.3g} MB"


async def show_first_pass(chunks: int, done: Callable[[], int]) -> None:
    """A bar on a terminal, if the pass is long."""
    if sys.stderr is None or not sys.stderr.isatty():
        return
    with Bar(desc="first pass", total=chunks, unit="chunk", delay=_BAR_DELAY, leave=False) as bar:
        moved = trio.current_time()
        while (count := done()) < chunks and trio.current_time() < moved + _BAR_PATIENCE:
            moved = trio.current_time() if count > bar.n else moved
            bar.update(count - bar.n)
            await trio.sleep(_BAR_PAUSE)
