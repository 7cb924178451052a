"""Which of a loader's readers go through a store, and how the store reads them."""

import math
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import trio

from ...pipeline._internal import background, size_of
from ...store import DataStore, Ranks
from ...store._internal import Lease, Records, copy_soon, keep, preload, registry, settings_of
from .._data._columns import Indices
from .._data._encoded import Undecodable
from .._data._images import as_raw_images
from .._data._reader import Reader, chunks_of, is_decoded_whole, name_of
from .._data._rows import Rows
from .._data._unreadable import fault_of, with_its_sample
from .._views._view import leaves, plan_reads
from ._fetcher import Attach, Fetches
from ._identity import through_cache
from ._packing import HEADER, layout_of, pack
from ._persistence import Persistence
from ._services import sweep
from ._workers import Workers

StoreSetting: TypeAlias = DataStore | Literal["auto"] | None

_INDICES_AT_ONCE = 2**16
#: Finding the chunks of a larger view would hold up the start.
_SURVEYED_UP_TO = 2**20
#: A call costs a third as much as decoding a chunk of 1 MB, so small chunks share one.
_BYTES_READ_TOGETHER = 4 * 2**20


class ReaderSource:
    """A reader, as the store sees it."""

    def __init__(
        self,
        reader: Any,
        decoded: bool,
        ranks: Ranks,
        workers: Workers,
        persistence: Persistence,
        attach: Attach,
    ) -> None:
        self.name, self.length, self.chunks = name_of(reader), len(reader), chunks_of(reader)
        self.whole_chunks = is_decoded_whole(reader)
        self.read_together = _read_together(reader, decoded)
        self._knob = workers.knob(reader)
        self.layouts: dict[int, Any] = {}
        self._reader, self._persistence, self._attach = reader, persistence, attach
        self._decodes = decoded and isinstance(reader, Reader) and reader.encodes
        self.has_copy = isinstance(reader, Reader) and reader.keeps_copy and not self._decodes
        self._decoders = trio.CapacityLimiter(workers.transform)
        self._serves_others = ranks.size > 1
        self._holder: background.Job[None] | None = None

    @property
    def calls(self) -> int:
        return self._knob.value

    def held_open(self) -> AbstractAsyncContextManager[Fetches]:
        return self._attach(self._reader)

    async def read(self, indices: Indices) -> Records:
        # Other ranks ask at any time, whatever this rank's own loaders are doing.
        if self._serves_others and self._holder is None:
            self._holder = background.submit(background.hold, self.held_open)
        async with self.held_open() as fetcher:
            (rows,) = await fetcher.fetch([indices], self._knob, self._persistence)
        if self._decodes:
            rows = await trio.to_thread.run_sync(_decoded, rows, indices, limiter=self._decoders)
        layout = layout_of(rows)
        self.layouts[layout.number] = layout
        if layout.has_objects:
            return await trio.to_thread.run_sync(pack, rows, layout, len(indices))
        return await copy_soon(size_of(rows.columns), pack, rows, layout, len(indices))

    def close(self) -> None:
        self._serves_others = False
        if self._holder is not None:
            self._holder.cancel()


def _read_together(reader: Any, decoded: bool) -> int:
    """Only samples whose size is known beforehand share a call."""
    if not isinstance(reader, Reader) or not reader.whole_chunks or (decoded and reader.encodes):
        return 0
    return _BYTES_READ_TOGETHER // record_size(reader) if has_one_size(reader) or reader.sample_bytes else 0


def has_one_size(leaf: Any) -> bool:
    """Whether `record_size` is more than an estimate."""
    plain = isinstance(leaf, Reader) and not leaf.encodes
    return plain and all(None not in x.shape and x.dtype.kind not in "OUT" for x in leaf.fields.values())


def _decoded(rows: Rows, indices: Indices) -> Rows:
    try:
        columns = {name: as_raw_images(x) for name, x in rows.columns.items()}
    except Undecodable as error:
        raise with_its_sample(error, rows.columns, indices) from None
    return Rows(columns, rows.form)


def describe_store(store: StoreSetting) -> str:
    """What all ranks must have alike. Their memory limits and spill folders may differ."""
    if isinstance(store, DataStore):
        mode, _, spill, decoded, cache, _ = settings_of(store)
        shares_disk = mode == "node" and bool(spill)
        return mode + ", spilling" * shares_disk + ", decoded" * bool(decoded) + ", cached" * bool(cache)
    if store is not None and store != "auto":
        raise TypeError(f'store must be "auto", None or a DataStore, not {store!r}')
    return str(store)


def lease_caches(
    reader: Any,
    store: StoreSetting,
    ranks: Ranks,
    workers: Workers,
    persistence: Persistence,
    attach: Attach,
    *,
    tolerant: bool,
) -> dict[int, Lease]:
    """The cache of each leaf that has one, by the leaf's `id`. All ranks call this together."""
    leases: dict[int, Lease] = {}
    sweep(ranks)  # first, since a service may hold leases
    if store is None:
        return leases
    registry(ranks).sweep()
    reached = _chunks_reached(reader)
    for leaf in leaves(reader):
        lease, decoded = None, isinstance(store, DataStore) and settings_of(store).decoded
        source = partial(ReaderSource, leaf, decoded, ranks, workers, persistence, attach)
        if isinstance(store, DataStore):
            lease = _given(leaf, source(), store, ranks)
        elif isinstance(leaf, Reader) and leaf.on_storage and not workers.inline:
            lease = _automatic(leaf, source(), ranks)
        if lease is None:
            continue
        leases[id(leaf)] = lease
        lease.cache.tenant.expect(reached.get(id(leaf)))
        if isinstance(store, DataStore) and settings_of(store).mode != "lazy":
            wanted = (indices for part, indices in _all_reads(reader) if part is leaf)
            preload(lease.cache, wanted, lambda error: tolerant and fault_of(error) is not None)
    return leases


def _chunks_reached(reader: Any) -> dict[int, Indices]:
    """For a small part of large data: the chunks that it touches of each leaf that has some, by its `id`."""
    if len(reader) > min(_SURVEYED_UP_TO, sum(map(len, leaves(reader))) // 2):
        return {}
    starts = {id(leaf): chunks for leaf in leaves(reader) if (chunks := chunks_of(leaf)) is not None}
    touched = {leaf: np.zeros(len(chunks), bool) for leaf, chunks in starts.items()}
    for leaf, indices in _all_reads(reader) if starts else ():
        if id(leaf) in starts:
            touched[id(leaf)][starts[id(leaf)].searchsorted(indices, "right") - 1] = True
    return {leaf: np.flatnonzero(mask) for leaf, mask in touched.items()}


def _given(leaf: Any, source: ReaderSource, store: DataStore, ranks: Ranks) -> Lease:
    caches = registry(ranks)
    if (lease := caches.existing(leaf, settings_of(store))) is None:
        lease = caches.add(leaf, through_cache(source, leaf, store, ranks), store, record_size(leaf))
    keep(store, lease)
    return lease


def _automatic(leaf: Reader, source: ReaderSource, ranks: Ranks) -> Lease | None:
    caches, size = registry(ranks), record_size(leaf)
    if lease := caches.existing(leaf, None):
        return lease
    # What lies on the host's own disk, and is read without decoding, would gain nothing from a copy there.
    room = caches.has_room(source, size, spilling=leaf.whole_chunks or not leaf.on_local_disk)
    return caches.add(leaf, source, DataStore(), size) if room else None


def record_size(leaf: Any) -> int:
    """What a sample takes, or at least takes."""
    if isinstance(leaf, Reader) and leaf.sample_bytes is not None:
        return HEADER + leaf.sample_bytes
    fields = leaf.fields.values() if isinstance(leaf, Reader) else ()
    return HEADER + sum(math.prod(n or 1 for n in field.shape) * field.dtype.itemsize for field in fields)


def _all_reads(reader: Any) -> Iterator[tuple[Any, Indices]]:
    """The leaves' indices that make up `reader`'s samples, a block at a time."""
    for start in range(0, len(reader), _INDICES_AT_ONCE):
        block = np.arange(start, min(start + _INDICES_AT_ONCE, len(reader)))
        yield from plan_reads(reader, block).reads
