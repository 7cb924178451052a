"""A loader's first stages over a reader."""

import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from ...pipeline import Stage
from ...pipeline._internal import OpenedStage, Tuning, altered
from ...store import DataStore
from ...store._internal import Lease, group_of
from .._data._parcel import Parcel
from .._data._rows import gives_plain_rows
from .._fetching._stage import Gathering, reading
from .._fetching._stores import ReaderSource, describe_store, lease_caches, record_size
from .._orders import ByChunk, bind_order
from .._views._view import leaves
from ._batch_stages import Transforming
from ._cursor import Cursor
from ._schedule import Position, make_schedule
from ._skipping import Skipping
from ._skips_agreed import SkipsAgreed
from ._supply import ASKED_AHEAD, Options, Supply, exchange_stage, require_mpi


class ReaderSupply(Supply):
    source_name = "order"

    def __init__(self, reader: Any, options: Options) -> None:
        self._reader, self._options = reader, options
        ranks = options.ranks
        if options.shuffle_buffer:
            raise ValueError("shuffle_buffer is for streams; a reader with a length is shuffled whole")
        if isinstance(options.store, DataStore):
            require_mpi(ranks, "a DataStore", "leave out store=")
        if options.skip_bad:
            require_mpi(ranks, "skip_bad", "leave the bad samples out with subset")
        order = bind_order(options.order, reader, options.batch_size, options.seed, shuffle=options.shuffle)
        self.schedule = make_schedule(order, options.batch_size, options.drop_last, ranks)
        self.steps = self.schedule.steps
        identity = {
            "samples": len(reader),
            "batch_size": options.batch_size,
            "seed": options.seed,
            "order": order.name,
            "drop_last": options.drop_last,
        }
        self.cursor = Cursor(self.steps, identity, options.skip_bad, speaks=ranks.rank == 0)
        self.transform = options.transforming()
        facts = {**identity, "store": describe_store(options.store), "skip_bad": options.skip_bad}
        group_of(ranks).meetings.agree("making a Loader", facts)
        # Held from here on, since a store that preloads already tunes them.
        self._knobs = [options.workers.knob(leaf) for leaf in leaves(reader)]
        for leaf in leaves(reader):
            options.workers.fit_chunks(leaf, record_size(leaf), options.pace.memory // 4)
        self.leases = leases = lease_caches(
            reader,
            options.store,
            ranks.alone if group_of(ranks).from_torch else ranks,
            options.workers,
            chunk_wise=isinstance(options.order, ByChunk),
            tolerant=options.skip_bad > 0,
            make_source=self._source_for,
        )
        options.pace.reads_are_kept = all(id(leaf) in leases for leaf in leaves(reader))
        self.stages = (self._skipping_stages if options.skip_bad else self._stages)(leases, self.transform)

    def parcels(self, start: Position) -> AsyncIterator[Parcel]:
        return self.schedule.parcels(start, self._options.pace)

    def _source_for(self, *args: Any) -> ReaderSource:
        source = self._make_source(*args)
        source.persistence = self._options.persistence
        return source

    def _make_source(self, *args: Any) -> ReaderSource:
        return ReaderSource(*args)

    def _reading(self, leases: Mapping[int, Lease], unfinished: bool) -> AbstractAsyncContextManager[Any]:
        options = self._options
        return reading(self._reader, leases, options.workers, options.pace, unfinished, options.persistence)

    def _read_stage(self, opener: Callable[[], Any], spare: int = 0) -> Stage:
        workers, pace, share = self._options.workers, self._options.pace, self.schedule.share
        readers = [
            (partial(workers.parcels, leaf, share, stored=id(leaf) in self.leases), knob)
            for leaf, knob in zip(leaves(self._reader), self._knobs, strict=True)
        ]

        def width() -> int:
            return spare + max(parcels(pace.batches_per_parcel(), knob.value) for parcels, knob in readers)

        tuning = Tuning(self._knobs, automatic=workers.automatic, width=width)
        return altered(OpenedStage(opener, "read", width()), _starts_singly=workers.automatic, _tuning=tuning)

    def _stages(self, leases: Mapping[int, Lease], transform: Transforming) -> list[Stage]:
        workers, exchanges = self._options.workers, _exchanges(leases)
        read = partial(self._reading, leases, exchanges)
        work = transform.work(plain_rows=all(map(gives_plain_rows, leaves(self._reader))))
        return [
            self._read_stage(read),
            *([exchange_stage(Gathering.complete)] if exchanges else []),
            workers.tuned_transform(Stage(work, name="transform")),
        ]

    def _skipping_stages(self, leases: Mapping[int, Lease], transform: Transforming) -> list[Stage]:
        options, schedule = self._options, self.schedule
        # Which sample is at fault shows only by reading again, so the read includes the store's exchange.
        read = partial(self._reading, leases, False)
        skipping = Skipping(
            options.skip_bad, len(self._reader), read, transform, options.workers.most_transforms
        )
        remembering = weakref.proxy(skipping)  # which refers to this supply, and so to the cursor
        self.cursor.on_load = lambda skipped: remembering.remember(skipped)
        stages: list[Stage] = [
            self._read_stage(skipping.reading, _exchanges(leases) * ASKED_AHEAD),
            options.workers.tuned_transform(OpenedStage(skipping.transforming, "transform", 1)),
        ]
        if options.ranks.size > 1:
            agreed = SkipsAgreed(
                options.ranks, lambda position: skipping.try_out(schedule.parcel(position, 1))
            )
            stages.append(exchange_stage(agreed))
        return stages


def _exchanges(leases: Mapping[int, Lease]) -> bool:
    return any(lease.cache.exchanges for lease in leases.values())
