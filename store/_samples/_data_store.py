"""The user's settings for keeping samples, and the caches that they lead to: one per reader and settings."""

import itertools
import os
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from ...pipeline._internal import byte_count
from .._ranks._group import Group, Ranks, group_of
from .._ranks._host import usable_memory
from ._cache import Cache
from ._lasting import checked_cache
from ._overflow import Household, Tenant
from ._ownership import Ownership
from ._records import Source
from ._shelves import Shelves
from ._tiers import Spill

#: Four times what a sample takes, which leaves most of the memory to the records.
_INDEX_BYTES = 96

Mode = Literal["lazy", "preload", "node"]


class Settings(NamedTuple):
    mode: Mode
    memory: int | None
    spill: Spill
    decoded: bool
    cache: Path | None = None
    cache_size: int | None = None


class DataStore:
    """Keeps samples in the ranks' memory, so that the job reads each from storage once.

    Loaders over the same reader, or over parts of it, share its samples if their stores' settings are equal.
    A copy or a pickle has the settings and no samples.

    Args:
        mode: `"lazy"`: each sample has one owner rank, which reads it when it is first asked for and serves
            it from then on. `"preload"`: owners read everything while the loader is made. `"node"`: likewise,
            and then each host has one copy in shared memory, so batches need no exchange.
        memory: The bytes of samples that one rank may keep; by default its share of half the host's memory.
        spill: Where what exceeds `memory` goes. `"auto"`: into up to half the free space of the host's
            temporary folder, if that is on its own disk. Or a folder; or False, to read it again.
        decoded: Whether to keep images as pixels, and not as the bytes of their files.
        cache: A folder that keeps what was read for later launches, for as long as the source is unchanged.
        cache_size: The most bytes in that folder; by default half of what its disk has free without them.
    """

    def __init__(
        self,
        mode: Mode = "lazy",
        *,
        memory: int | None = None,
        spill: str | os.PathLike[str] | Literal[False] | None = "auto",
        decoded: bool = False,
        cache: str | os.PathLike[str] | None = None,
        cache_size: int | None = None,
    ) -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"mode must be one of {get_args(Mode)}, not {mode!r}")
        limit = None if memory is None else byte_count("memory", memory)
        if spill is not False and not isinstance(spill, str | os.PathLike | None):
            raise TypeError(f'spill must be "auto", a folder or False, not {spill!r}')
        place: Spill = "auto" if spill == "auto" else Path(spill).expanduser() if spill else False
        self.__setstate__(Settings(mode, limit, place, decoded, *checked_cache(cache, cache_size)))

    def __getstate__(self) -> Settings:
        return self._settings

    def __setstate__(self, settings: Settings) -> None:
        self._settings = settings
        self._household = None if settings.memory is None else Household(settings.memory)
        #: Keeps the samples for a later loader, after those that read them have gone.
        self._leases: set[object] = set()

    def __repr__(self) -> str:
        mode, memory, spill, decoded, cache, cache_size = self._settings
        rest = f"decoded={decoded}" + f", cache={str(cache)!r}, cache_size={cache_size}" * bool(cache)
        return f"DataStore({mode!r}, memory={memory}, spill={spill and str(spill)!r}, {rest})"


def settings_of(store: DataStore) -> Settings:
    return store._settings


def keep(store: DataStore, lease: object) -> None:
    """Let the cache of `lease` live as long as `store` does."""
    store._leases.add(lease)


def let_go(store: DataStore, leases: Iterable[object]) -> None:
    store._leases.difference_update(leases)


class Lease:
    """Keeps a cache alive. When all ranks' leases have gone, so does the cache."""

    def __init__(self, entry: "_Entry") -> None:
        self.cache, self._entry = entry.cache, entry

    # Not `weakref.finalize`, which would hold the reader, and so a loader that the reader refers to.
    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing() and self.cache.group.size == 1:
            self.cache.close()


@dataclass
class _Entry:
    reader: object
    settings: Settings
    cache: Cache
    lease: Callable[[], Lease | None] = lambda: None


class Registry:
    """A group's caches. Every rank makes the same calls here, so their registries stay alike."""

    def __init__(self, group: Group) -> None:
        self._group = group
        #: With no other rank to serve, only its lease keeps an entry.
        self._entries: MutableMapping[int, _Entry] = {} if group.size > 1 else weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._default = Household(usable_memory() // group.ranks.local_size // 2)

    def sweep(self) -> None:
        """Free the caches that no rank uses any more. Until then, each rank serves the others."""
        if self._entries and (post := self._group.post):
            unused = {number for number, entry in self._entries.items() if entry.lease() is None}
            for number in set.intersection(*self._group.meetings.meet("freeing unused stores", unused)):
                self._entries.pop(number).cache.close()
                post.withdraw(number)

    def existing(self, reader: object, settings: Settings | None) -> Lease | None:
        """The reader's cache with these settings, or with any if they are None."""
        for entry in list(self._entries.values()):
            if entry.reader is reader and settings in (None, entry.settings):
                lease = entry.lease()
                if lease is not None or self._group.size > 1:
                    return lease or _lease(entry)
        return None

    def has_room(self, source: Source, record_bytes: int, *, spilling: bool) -> bool:
        """Whether every rank's default store can take it beside the others: in memory, or by `spilling`."""
        share = self._ownership(source).most_samples
        fits = self._default.expected + share * record_bytes <= self._default.budget.limit
        # Samples that are not in chunks have an index that grows with them.
        may_spill = spilling and (
            source.chunks is not None or _INDEX_BYTES * share <= self._default.budget.limit
        )
        return all(self._group.meetings.meet("choosing a store", fits or may_spill))

    def add(self, reader: object, source: Source, store: DataStore, record_bytes: int) -> Lease:
        """A new cache. `record_bytes` is the usual size of a record, or the least that it can be."""
        group, post, ownership = self._group, self._group.post, self._ownership(source)
        number = post.new_number() if post else next(self._numbers)
        settings, household = store._settings, store._household or self._default
        per_host = settings.mode == "node" and group.size > 1
        spill: Spill = (
            False if settings.spill == "auto" and source.has_copy and not per_host else settings.spill
        )
        shelves = Shelves(ownership, household.budget, spill, group, per_host)
        cache = Cache(number, group, Tenant(source, ownership, shelves, record_bytes), household)
        entry = self._entries[number] = _Entry(reader, settings, cache)
        if post is not None:
            post.offer(number, cache.serve)
            chunks = None if source.chunks is None else (len(source.chunks), zlib.crc32(source.chunks.data))
            facts = {
                "the store's number": number,
                "the length": source.length,
                "the chunks' count and sum": chunks,
            }
            group.meetings.agree("making a store", facts)
        return _lease(entry)

    def _ownership(self, source: Source) -> Ownership:
        return Ownership(source.length, source.chunks, self._group.rank, self._group.size)


def _lease(entry: _Entry) -> Lease:
    lease = Lease(entry)
    entry.lease = weakref.ref(lease)
    return lease


@cache
def registry(ranks: Ranks) -> Registry:
    return Registry(group_of(ranks))
