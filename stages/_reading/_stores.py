"""Which of a loader's readers go through a store, and how the store reads them."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, TypeAlias

import numpy as np
import trio

from ...pipeline import _background as background
from ...pipeline._cargo import size_of
from ...store import DataStore, Ranks
from ...store._samples._preload import preload
from ...store._samples._records import Records, copy_soon
from ...store._samples._registry import Lease, registry
from .._columns import Indices
from .._encoded import Undecodable
from .._images import as_raw_images
from .._reader import Reader, chunks_of, name_of
from .._rows import Rows
from .._services import sweep
from .._unreadable import fault_of, with_its_sample
from .._views._view import leaves, plan_reads
from .._workers import Workers
from ._fetcher import Fetcher, attached
from ._packing import HEADER, layout_of, pack
from ._persistence import ONCE

StoreSetting: TypeAlias = DataStore | Literal["auto"] | None

_INDICES_AT_ONCE = 2**16
#: A call costs a third as much as decoding a chunk of 1 MB, so small chunks share one.
_BYTES_READ_TOGETHER = 4 * 2**20


class ReaderSource:
    """A reader, as the store sees it."""

    persistence = ONCE

    def __init__(self, reader: Any, workers: Workers, ranks: Ranks, decoded: bool = False) -> None:
        self.name, self.length, self.chunks = name_of(reader), len(reader), chunks_of(reader)
        self.read_together = _read_together(reader, decoded)
        self._knob = workers.knob(reader)
        self.layouts: dict[int, Any] = {}
        self._reader = reader
        self._decodes = decoded and getattr(reader, "_encodes", False)
        self._decoders = trio.CapacityLimiter(workers.transform)
        self._serves_others = ranks.size > 1
        self._holder: background.Job[None] | None = None

    @property
    def calls(self) -> int:
        return self._knob.value

    def held_open(self) -> AbstractAsyncContextManager[Fetcher]:
        return attached(self._reader)

    async def read(self, indices: Indices) -> Records:
        # Other ranks ask at any time, whatever this rank's own loaders are doing.
        if self._serves_others and self._holder is None:
            self._holder = background.submit(background.hold, self.held_open)
        async with self.held_open() as fetcher:
            (rows,) = await fetcher.fetch([indices], self._knob, self.persistence)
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
    if not isinstance(reader, Reader) or not reader._whole_chunks or (decoded and reader._encodes):
        return 0
    fixed = all(None not in x.shape and x.dtype.kind not in "OUT" for x in reader.fields.values())
    return _BYTES_READ_TOGETHER // record_size(reader) if fixed or reader._sample_bytes else 0


def _decoded(rows: Rows, indices: Indices) -> Rows:
    try:
        columns = {name: as_raw_images(x) for name, x in rows.columns.items()}
    except Undecodable as error:
        raise with_its_sample(error, rows.columns, indices) from None
    return Rows(columns, rows.form)


def describe_store(store: StoreSetting) -> str:
    """What all ranks must have alike. Their memory limits and spill folders may differ."""
    if isinstance(store, DataStore):
        mode, _, spill, decoded = store._settings
        return f"{mode}{', spilling' if spill else ''}{', decoded' if decoded else ''}"
    if store is not None and store != "auto":
        raise TypeError(f'store must be "auto", None or a DataStore, not {store!r}')
    return str(store)


def lease_caches(
    reader: Any,
    store: StoreSetting,
    ranks: Ranks,
    workers: Workers,
    *,
    chunk_wise: bool,
    tolerant: bool,
    make_source: Callable[..., ReaderSource] = ReaderSource,
) -> dict[int, Lease]:
    """The cache of each leaf that has one, by the leaf's `id`. All ranks call this together."""
    leases: dict[int, Lease] = {}
    sweep(ranks)  # first, since a service may hold leases
    if store is None:
        return leases
    registry(ranks).sweep()
    for leaf in leaves(reader):
        lease = None
        if isinstance(store, DataStore):
            lease = _given(leaf, make_source(leaf, workers, ranks, store._settings.decoded), store, ranks)
            if store._settings.mode != "lazy":
                preload(
                    lease.cache, _wanted(reader, leaf), lambda error: tolerant and fault_of(error) is not None
                )
        elif isinstance(leaf, Reader) and leaf._on_storage and not workers.inline:
            lease = _automatic(leaf, make_source(leaf, workers, ranks), ranks, chunk_wise)
        if lease is not None:
            lease.cache.chunk_wise |= chunk_wise and lease.cache.source.chunks is not None
            leases[id(leaf)] = lease
    return leases


def _given(leaf: Any, source: ReaderSource, store: DataStore, ranks: Ranks) -> Lease:
    caches = registry(ranks)
    lease = caches.existing(leaf, store._settings) or caches.add(leaf, source, store, record_size(leaf))
    store._leases.add(lease)
    return lease


def _automatic(leaf: Reader, source: ReaderSource, ranks: Ranks, chunk_wise: bool) -> Lease | None:
    caches, size = registry(ranks), record_size(leaf)
    if lease := caches.existing(leaf, None):
        return lease
    # A chunk-wise order needs the chunks in use kept, above all when the whole does not fit.
    return caches.add(leaf, source, DataStore(), size) if chunk_wise or caches.fits(source, size) else None


def record_size(leaf: Any) -> int:
    """What a sample takes, or at least takes."""
    if isinstance(leaf, Reader) and leaf._sample_bytes is not None:
        return HEADER + leaf._sample_bytes
    fields = leaf.fields.values() if isinstance(leaf, Reader) else ()
    return HEADER + sum(math.prod(n or 1 for n in field.shape) * field.dtype.itemsize for field in fields)


def _wanted(reader: Any, leaf: Any) -> Iterator[Indices]:
    """The indices of `leaf` that make up `reader`'s samples, a block at a time."""
    for start in range(0, len(reader), _INDICES_AT_ONCE):
        block = np.arange(start, min(start + _INDICES_AT_ONCE, len(reader)))
        yield from (indices for part, indices in plan_reads(reader, block).reads if part is leaf)
