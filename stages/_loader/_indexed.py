"""The source of a loader whose reader has a length: which samples come when, and where they are kept."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import trio

from ...pipeline._internal import background
from ...store import DataStore
from ...store._internal import group_of
from .._data._columns import Columns
from .._data._encoded import all_decoded
from .._data._parcel import Parcel
from .._data._reader import Reader
from .._fetching._fetcher import attached, is_plainly_called
from .._fetching._pace import Pace
from .._fetching._persistence import ONCE
from .._fetching._reading import reading
from .._fetching._stores import describe_store, lease_caches, record_size
from .._orders import bind_order
from .._processes import Pool
from .._views._view import follow_tensors, leaves
from ._foresight import warn_of_passes
from ._from_torch import agreed_subsets
from ._indexed_cursor import IndexedCursor
from ._lookahead import Lookahead, Wanted
from ._options import Options
from ._schedule import Position, Schedule, make_schedule


class IndexedSource:
    name = "order"
    #: Its runs may overlap, and what they prefetched can be had again.
    exclusive, rewinds = False, True

    def __init__(self, reader: Any, options: Options, pace: Pace, pool: Pool | None) -> None:
        self.reader, self._options, self._pace = reader, options, pace
        ranks, group, stored = options.ranks, group_of(options.ranks), isinstance(options.store, DataStore)
        subsets = agreed_subsets(reader, ranks)
        if options.shuffle_buffer:
            raise ValueError("shuffle_buffer is for streams; a reader with a length is shuffled whole")
        schedule, identity = self._plan()
        self.cursor = IndexedCursor(schedule, identity, options.skip_bad)
        self.cursor.subsets = subsets
        facts = {**identity, "store": describe_store(options.store), "skip_bad": options.skip_bad}
        group.meetings.agree("making a Loader", facts | {"the mixture": schedule.order.stages})
        #: The pool, if it reads whole samples, as against single leaves for a store.
        self.reading_pool = pool if pool and pool.recipe.read_leaves and not stored else None
        # Held from here on, since a store that preloads already tunes them.
        self.knobs = [options.workers.knob(leaf) for leaf in leaves(reader)]
        for leaf in leaves(reader):
            options.workers.fit_chunks(leaf, record_size(leaf), options.memory // 4)
        self.leases = lease_caches(
            reader,
            None if self.reading_pool else options.store,
            ranks,
            options.workers,
            options.persistence,
            pool.attached if pool else attached,
            tolerant=options.skip_bad > 0,
        )
        #: Whether other ranks keep some of its samples.
        self.exchanges = any(lease.cache.exchanges for lease in self.leases.values())
        pace.reads_are_kept = all(id(leaf) in self.leases for leaf in leaves(reader))
        #: Whether all its work is plain calls on the loop's own thread.
        self.needs_no_loop = (
            options.workers.inline
            and not (pool or self.leases or options.skip_bad or options.stages)
            and options.persistence == ONCE
            and all(map(is_plainly_called, leaves(reader)))
        )
        # Arrays in memory and the user's own objects may be changed between two epochs.
        fixed = all(id(x) in self.leases or (isinstance(x, Reader) and x.on_storage) for x in leaves(reader))
        self._gated = not fixed or options.batching.runs_users_code or bool(options.stages)
        self._has_foreseen = ranks.rank > 0

    @property
    def schedule(self) -> Schedule:
        """Loading a state may replace it."""
        return self.cursor.schedule

    def _plan(self) -> tuple[Schedule, dict[str, Any]]:
        """A schedule, and what a state must have alike."""
        options, self._length = self._options, len(self.reader)
        order = bind_order(
            options.order, self.reader, options.batch_size, options.seed, shuffle=options.shuffle
        )
        schedule = make_schedule(order, options.batch_size, options.drop_last, options.ranks)
        return schedule, options.identity(self._length, order.name)

    def fill_ranks(self) -> bool:
        """From now on, give every rank a sample in every batch. Whether that is new."""
        before, filled = self.schedule, replace(self.schedule, fills_ranks=True)
        if (size := min(before.batch_size, before.order.size)) < before.ranks:
            raise ValueError(
                f"a batch of {size} leaves some of the {before.ranks} ranks no sample, and this trainer "
                "cannot do without one. Use fewer ranks, or a larger batch_size, which counts them all."
            )
        if (start := self.cursor.next_start).step >= filled.steps_in(start.epoch):
            raise ValueError(
                f"the loader stands before a last batch too small for {before.ranks} ranks, whose samples "
                "would be missed. Resume on as many ranks as before."
            )
        self.cursor.schedule = before if before.fills_ranks else filled
        return not before.fills_ranks

    def follow_length(self) -> bool:
        """Plan anew if the dataset has grown or shrunk. Whether it has."""
        follow_tensors(self.reader)
        if len(self.reader) == self._length:
            return False
        if self.leases:
            raise ValueError(
                f"the dataset had {self._length:,} samples and now has {len(self.reader):,}, so those in its "
                "DataStore may be others. Make a new loader and a new store."
            )
        self.cursor.resize(*self._plan())
        return True

    def parcels(self, start: Position) -> AsyncIterator[Parcel]:
        caches = {leaf: x.cache for leaf, x in self.leases.items() if x.cache.tenant.can_gather}
        if not caches:
            return self.schedule.parcels(start, self._pace, gated=self._gated)
        ahead = Lookahead(self.reader, self.schedule, caches, None if self._has_foreseen else self._foresee)
        return ahead.parcels(start, self._pace, gated=self._gated)

    def _foresee(self, first: list[Wanted], steps: int) -> None:
        self._has_foreseen = True
        warn_of_passes(self.reader, self.schedule, self._options.seed, first, steps)

    def read_singly(self, samples: Sequence[int], seconds: float) -> dict[int, Columns]:
        """Those of `samples` that can be read within `seconds`, each as one decoded row, untransformed.

        They come through the store, so that none is read from storage twice.
        """
        found: dict[int, Columns] = {}
        pace = Pace(grouping=False, memory=self._options.memory)

        async def read_all() -> None:
            with trio.move_on_after(seconds):
                for sample in samples:
                    one = np.array([sample], np.int64)
                    with suppress(Exception):
                        async with reading(self.reader, self.leases, self._options.workers, pace) as read:
                            parcel = await read(Parcel(0, 0, [0, 1], [1], [False], one, one))
                        found[sample] = await trio.to_thread.run_sync(all_decoded, parcel.columns)

        background.run(read_all)
        return found
