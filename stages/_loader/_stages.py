"""A loader's stages, in their order, and where each runs the user's code.

Up to the transform, a stage gets and gives a `Parcel`. From there on it is a list of `Delivery`, one for each
of the parcel's batches. Stages are opened for each run, with the `Route` that its batches take.
"""

import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from ...pipeline import Stage
from ...pipeline._internal import OpenedStage, Tuning, current_meter, measure, size_of
from .._data._batch import Delivery
from .._data._narrow import CACHED_BYTES, wide_bytes
from .._data._parcel import Parcel
from .._data._rows import gives_plain_rows
from .._fetching._fetcher import one_at_a_time, read_here
from .._fetching._pace import Pace
from .._fetching._reading import Gathering, reading
from .._processes import Pool
from .._transfer import Route, finishing, transferring
from .._views._view import leaves, narrowed, plan_reads
from ..transforms._functions import adopt
from ._indexed import IndexedSource
from ._options import Options
from ._skipping import Opener, Skipping
from ._skips_agreed import SkipsAgreed
from ._streams import StreamSource

OWN_STAGES = ("order", "read", "exchange", "transform", "transfer", "compute")
#: A reply takes some milliseconds when the other rank is busy computing.
_ASKED_AHEAD = 4


def build_stages(
    source: IndexedSource | StreamSource, options: Options, pace: Pace, pool: Pool | None
) -> list[Stage]:
    """All that follows the source. With a `pool`, the user's code runs there, and otherwise on threads."""
    work, narrow = _Work(options, pace), None
    remote = pool if not options.batching.only_cuts else None
    epoch = sys.maxsize if isinstance(source, StreamSource) else source.schedule.samples
    transform: Opener = (
        partial(work.transform_on, remote, epoch) if remote else partial(work.transform, False)
    )
    if isinstance(source, StreamSource):
        own = [*[_exchange(source.counted)] * source.exchanges, _transform(transform, options, remote)]
    elif options.skip_bad:
        # Which sample is at fault shows only by reading again, so the read includes the store's exchange.
        skipping = Skipping(source, options, partial(work.read, source, source.reader, False), transform)
        own = [
            _read(skipping.reading, source, options, pace, spare=source.exchanges * _ASKED_AHEAD),
            _transform(skipping.transforming, options, remote),
        ]
        if options.ranks.size > 1:
            own.append(_exchange(SkipsAgreed(options.ranks, source.cursor, skipping.try_out)))
    elif source.reading_pool:
        # The transform stage only keeps its line in the statistics.
        own = [
            _read(partial(work.one_trip, source, source.reading_pool), source, options, pace),
            Stage(_done_already, name="transform", capacity=0),
        ]
    else:
        if options.batching.only_cuts and all(map(gives_plain_rows, leaves(source.reader))):
            narrow = None if options.stages else narrowed(source.reader)
            transform = partial(work.transform, True) if narrow is None else work.cut_narrow
        reader = source.reader if narrow is None else narrow
        own = [
            _read(partial(work.read, source, reader, source.exchanges), source, options, pace),
            *[_exchange(Gathering.complete)] * source.exchanges,
            _transform(transform, options, remote),
        ]
    collated = options.collate_fn is not None
    transfer = partial(transferring, ranks=options.ranks.size, collated=collated, narrow=narrow is not None)
    return [*own, *options.stages, OpenedStage(transfer, "transfer", 1, capacity=1)]


def plain_works(source: IndexedSource, options: Options, route: Route) -> list[Callable[[Any], Any]]:
    """The work of each of those stages, for a source that `needs_no_loop`."""
    alone = {id(leaf) for leaf in leaves(source.reader) if one_at_a_time(leaf)}

    def read(parcel: Parcel) -> Parcel:
        plan = plan_reads(source.reader, parcel.indices)
        answers = [read_here(leaf, indices, alone=id(leaf) in alone) for leaf, indices in plan.reads]
        parcel.columns, parcel.form = plan.assemble(iter(answers))
        return parcel

    finish = finishing(options.ranks.size, collated=options.collate_fn is not None)
    transform = partial(options.batching, defer=bool(route.device) and options.transforms_come_last)
    return [read, transform, partial(finish, device=route.device)]


def _read(opener: Opener, source: IndexedSource, options: Options, pace: Pace, spare: int = 0) -> Stage:
    if source.reading_pool:
        return OpenedStage(opener, "read", 1, tuning=source.reading_pool.tuning)
    workers, share = options.workers, source.schedule.share
    readers = [
        (partial(workers.parcels, leaf, share, stored=id(leaf) in source.leases), knob)
        for leaf, knob in zip(leaves(source.reader), source.knobs, strict=True)
    ]

    def width() -> int:
        return spare + max(parcels(pace.batches_per_parcel(), knob.value) for parcels, knob in readers)

    tuning = Tuning(source.knobs, automatic=workers.automatic, width=width)
    return OpenedStage(opener, "read", width(), tuning=tuning, starts_singly=workers.automatic)


def _exchange(work: Callable[[Any], Any]) -> Stage:
    return Stage(work, name="exchange", workers=_ASKED_AHEAD, capacity=0)


def _transform(opener: Opener, options: Options, pool: Pool | None) -> Stage:
    if pool:
        return OpenedStage(opener, "transform", 1, tuning=pool.tuning)
    return OpenedStage(
        opener, "transform", options.workers.transform, tuning=options.workers.transform_tuning()
    )


async def _done_already(deliveries: list[Delivery]) -> list[Delivery]:
    return deliveries


class _Work:
    """Each method opens a stage for one run, and yields the function that it calls on each parcel."""

    def __init__(self, options: Options, pace: Pace) -> None:
        self._options, self._pace = options, pace
        self._seconds = self._transform_seconds = 0.0

    @asynccontextmanager
    async def read(
        self, source: IndexedSource, reader: Any, unfinished: bool, route: Route | None
    ) -> AsyncIterator[Any]:
        options, pool = self._options, source.reading_pool
        if pool is None:
            opened = reading(
                reader,
                source.leases,
                options.workers,
                self._pace,
                options.persistence,
                unfinished=unfinished,
            )
            async with opened as read:
                yield read
            return

        async def read_there(parcel: Parcel) -> Any:
            return (await shift.ask(parcel.describe(), "read", parcel)).value

        async with pool.shift(route) as shift:
            yield read_there

    @asynccontextmanager
    async def transform(self, only_cuts: bool, route: Route | None) -> AsyncIterator[Any]:
        """Merely cutting arrays into batches takes less time than a hop to a thread."""

        def on_thread(parcel: Parcel) -> list[Delivery]:
            started = time.perf_counter()
            deliveries = self._options.batching(parcel, defer=self._defers(route))
            return self._paced(deliveries, time.perf_counter() - started, "transform")

        async def on_loop(parcel: Parcel) -> list[Delivery]:
            return on_thread(parcel)

        yield on_loop if only_cuts else on_thread

    @asynccontextmanager
    async def cut_narrow(self, route: Route | None) -> AsyncIterator[Any]:
        """For tokens that are widened batch by batch, by the transfer stage or by the loop."""
        finish = finishing(self._options.ranks.size, collated=False, narrow=True)

        async def cut(parcel: Parcel) -> list[Delivery]:
            started = time.perf_counter()
            deliveries = self._options.batching(parcel, defer=False)
            late = not (route and route.device) and wide_bytes(deliveries[0].batch) <= CACHED_BYTES
            for delivery in deliveries:
                if late:
                    delivery.finish = finish
                else:  # so that parcels are sized by what they will take
                    delivery.nbytes = wide_bytes(delivery.batch)
            return self._paced(deliveries, time.perf_counter() - started, "transform")

        yield cut

    @asynccontextmanager
    async def transform_on(self, pool: Pool, epoch: int, route: Route | None) -> AsyncIterator[Any]:
        async def transform(parcel: Parcel) -> list[Delivery]:
            reply = await shift.ask(parcel.describe(), "transform", parcel, self._defers(route))
            if not pool.recipe.read_leaves:  # so this is all that the workers do
                pool.headcount.observe(*measure(reply.value), reply.seconds, epoch)
            return self._paced(reply.value, reply.seconds, "transform")

        async with pool.shift(route) as shift:
            yield transform

    @asynccontextmanager
    async def one_trip(self, source: IndexedSource, pool: Pool, route: Route | None) -> AsyncIterator[Any]:
        async def read_and_transform(parcel: Parcel) -> list[Delivery]:
            reply = await shift.ask(parcel.describe(), "read_and_transform", parcel, self._defers(route))
            deliveries, transform_seconds = reply.value
            pool.headcount.observe(*measure(deliveries), reply.seconds, source.schedule.samples)
            self._seconds += reply.seconds
            self._transform_seconds += transform_seconds
            if (meter := current_meter.get()) is not None:
                meter.note(transform_share=self._transform_seconds / self._seconds)
            return self._paced(deliveries, reply.seconds, "read", "transform")

        async with pool.shift(route) as shift:
            yield read_and_transform

    def _defers(self, route: Route | None) -> bool:
        """Whether to leave arithmetic for the device, which only transforms that come last can."""
        return bool(route and route.device) and self._options.transforms_come_last

    def _paced(self, deliveries: list[Delivery], seconds: float, *stages: str) -> list[Delivery]:
        for stage in stages:
            self._pace.observe(stage, len(deliveries), seconds, measure(deliveries)[1])
        return deliveries


class UserStage(Stage):
    """A user's stage, whose work takes one batch, where the others take a list of them."""

    def __init__(self, stage: Stage, *, collated: bool) -> None:
        vars(self).update(vars(stage))
        self._collated = collated

    def _argument(self, item: list[Delivery]) -> Any:
        (delivery,) = item
        if self.retries:  # a retry must not see what a failed call changed
            return deepcopy(delivery.batch)
        return delivery.batch if self._collated else dict(delivery.batch)

    def _result(self, item: list[Delivery], returned: Any) -> list[Delivery]:
        if returned is None or not (self._collated or isinstance(returned, Mapping)):
            raise TypeError(f"the stage {self.name!r} returned {type(returned).__name__}, not the batch")
        if not self._collated:
            given = item[0].batch
            returned = {
                name: x if isinstance(x, list) else adopt(x, given.get(name)) for name, x in returned.items()
            }
        delivery = replace(item[0], batch=returned, nbytes=size_of(returned))
        return [delivery]
