"""One cache per reader and settings. Every rank makes the same calls here, so their registries stay alike."""

import itertools
import sys
import weakref
import zlib
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import cache

from .._ranks import Ranks
from .._ranks._group import group_of
from .._ranks._host import usable_memory
from ._cache import Cache
from ._data_store import DataStore, Settings
from ._ownership import Ownership
from ._records import Source
from ._shelves import Shelves, private_index, shared_index
from ._tiers import Budget, Disk, PrivateMemory, SharedMemory, Tier


class Lease:
    """Keeps a cache alive. When all ranks' leases have gone, so does the cache."""

    def __init__(self, entry: "_Entry") -> None:
        self.cache, self._entry = entry.cache, entry

    # Not `weakref.finalize`, which would hold the reader, and so a loader that the reader refers to.
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and self.cache.ranks.size == 1:
            self.cache.close()


@dataclass
class _Entry:
    reader: object
    settings: Settings
    cache: Cache
    #: What the cache will take when it is full, if that is known.
    expected_bytes: int
    lease: Callable[[], Lease | None] = lambda: None


class Registry:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        #: With no other rank to serve, only its lease keeps an entry.
        self._entries: MutableMapping[int, _Entry] = {} if ranks.size > 1 else weakref.WeakValueDictionary()
        self._new_number = (
            itertools.count().__next__ if (post := group_of(ranks).post) is None else post.new_number
        )
        self._default_budget = Budget(usable_memory() // ranks.local_size // 2)

    def sweep(self) -> None:
        """Free the caches that no rank uses any more. Until then, each rank serves the others."""
        if self._ranks.size > 1 and self._entries:
            unused = {number for number, entry in self._entries.items() if entry.lease() is None}
            for number in set.intersection(
                *group_of(self._ranks).meetings.meet("freeing unused stores", unused)
            ):
                self._drop(number)

    def existing(self, reader: object, settings: Settings | None) -> Lease | None:
        """The reader's cache with these settings, or with any if they are None."""
        for entry in list(self._entries.values()):
            if entry.reader is reader and settings in (None, entry.settings):
                lease = entry.lease()
                if lease is not None or self._ranks.size > 1:
                    return lease or _lease(entry)
        return None

    def fits(self, source: Source, record_bytes: int) -> bool:
        """Whether every rank has room for its share beside the other caches, at the default limit."""
        promised = sum(entry.expected_bytes for entry in list(self._entries.values()))
        fits = promised + self._ownership(source).most_samples * record_bytes <= self._default_budget.limit
        return all(group_of(self._ranks).meetings.meet("choosing a store", fits))

    def add(self, reader: object, source: Source, store: DataStore, record_bytes: int) -> Lease:
        """A new cache. `record_bytes` is the usual size of a record, or 0 if that is unknown."""
        ranks, number, ownership = self._ranks, self._new_number(), self._ownership(source)
        per_host = store._settings.mode == "node" and ranks.size > 1
        cache = Cache(
            number, source, ranks, ownership, self._shelves(source, ownership, store, per_host), per_host
        )
        expected = min(ownership.samples * record_bytes, (store._budget or self._default_budget).limit)
        entry = self._entries[number] = _Entry(reader, store._settings, cache, expected)
        if (post := group_of(ranks).post) is not None:
            post.offer(number, cache.serve)
            chunks = None if source.chunks is None else (len(source.chunks), zlib.crc32(source.chunks.data))
            facts = {
                "the store's number": number,
                "the length": source.length,
                "the chunks' count and sum": chunks,
            }
            group_of(ranks).meetings.agree("making a store", facts)
        return _lease(entry)

    def _ownership(self, source: Source) -> Ownership:
        return Ownership(source.length, source.chunks, self._ranks.rank, self._ranks.size)

    def _shelves(self, source: Source, ownership: Ownership, store: DataStore, per_host: bool) -> Shelves:
        budget, spill = store._budget or self._default_budget, store._settings.spill
        host = group_of(self._ranks).host if per_host else group_of(self._ranks.alone).host
        tiers: list[Tier] = [
            SharedMemory(budget, host)
            if per_host
            else PrivateMemory(min(budget.limit, usable_memory()), budget)
        ]
        if spill is not None:
            tiers.append(Disk(spill, host, self._ranks.local_size))
        return Shelves(
            shared_index(source.length, host) if per_host else private_index(ownership.samples), tiers, budget
        )

    def _drop(self, number: int) -> None:
        self._entries.pop(number).cache.close()
        if (post := group_of(self._ranks).post) is not None:
            post.withdraw(number)


def _lease(entry: _Entry) -> Lease:
    lease = Lease(entry)
    entry.lease = weakref.ref(lease)
    return lease


@cache
def registry(ranks: Ranks) -> Registry:
    return Registry(ranks)
