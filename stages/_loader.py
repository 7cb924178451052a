"""The pipeline from a reader to batches."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, closing
from typing import Any, Self

import torch
import trio

from ..pipeline import Stage, Statistics
from ..pipeline._checks import byte_count, whole_number
from ..pipeline._handoff import Handoff
from ..pipeline._run import DEFAULT_MEMORY, Run, Wiring
from ..pipeline._stage import altered, as_stages
from ..pipeline._tasks import plain_nursery
from ..store import Ranks, world
from ._assembly import Assembly
from ._batch import Delivery
from ._batch_stages import BatchStage, Collate, Transforming, transfer
from ._by_chunk import ByChunk
from ._cursor import Cursor
from ._feeds import PlainFeed, TrioEpochs, TrioFeed
from ._order import Order, Sequential, Shuffled
from ._pace import Pace
from ._schedule import Position, make_schedule
from ._stores import StoreSetting, describe_store, lease_caches
from ._view import as_reader
from ._workers import Workers, WorkersSetting

_OWN_STAGES = ("order", "read", "exchange", "transform", "transfer", "compute")
_REMEDIES = {
    "order": "make the order cheaper to compute",
    "read": "keep its samples with store=DataStore(), or raise workers={'read': N} if it is thread-safe",
    "exchange": "use DataStore('node') if a host has room for all the data, or keep smaller samples",
    "transform": "make the transforms or collate_fn cheaper, or raise workers={'transform': N}",
    "transfer": "send smaller values to the device, and convert them there",
}


class Loader:
    """Batches of a reader's samples, read and transformed ahead of the loop that takes them.

    Each loop over it is a new epoch. The samples of a batch and their random transforms depend only on the
    seed, the epoch and the step.

    Args:
        reader: An object with `__len__` and either `read(indices)` or `__getitem__(index)`, plain or async;
            or an array, or a dict or tuple of arrays.
        batch_size: The samples in a batch, over all ranks.
        shuffle: Whether each epoch has a random order of its own.
        seed: Fixes the order and the transforms' randomness.
        order: Replaces the shuffle: `ByChunk()`.
        transforms: Built-in transforms, `PerSample` functions and functions of a batch, applied in turn.
        collate_fn: Makes a batch from the list of its samples, as in torch.
        stages: Further `Stage`s after the transforms. Each gets and returns one batch: a dict of arrays, or
            what `collate_fn` made.
        store: A `DataStore` that keeps the samples, or None. `"auto"` keeps those of a built-in file
            reader if they fit in memory.
        device: Where to put the tensors.
        drop_last: Whether to leave out a last batch that is short.
        skip_bad: How many distinct unreadable samples may be left out. Each is named in the log.
        workers: How many reads and transforms run at once: one number, or `{"read": n, "transform": m}`.
            With 0, everything runs on the loop's own thread when a batch is asked for, for debugging.
        memory: The bytes that prefetched batches may take. Each stage may hold one however large it is.
        ranks: The ranks that share each batch; by default all. Each of them must make this loader.
    """

    def __init__(
        self,
        reader: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        order: ByChunk | None = None,
        transforms: Iterable[Any] = (),
        collate_fn: Collate | None = None,
        stages: Iterable[Stage | Callable[[Any], Any]] = (),
        store: StoreSetting = "auto",
        device: torch.device | str | int | None = None,
        drop_last: bool = False,
        skip_bad: int = 0,
        workers: WorkersSetting = "auto",
        memory: int = DEFAULT_MEMORY,
        ranks: Ranks | None = None,
    ) -> None:
        self._parked: PlainFeed | None = None
        self._ranks = ranks = ranks or world()
        self._reader = reader = as_reader(reader)
        seed, skip_bad = whole_number("seed", seed, 0), whole_number("skip_bad", skip_bad, 0)
        self._schedule = make_schedule(_order(reader, order, shuffle, seed), batch_size, drop_last, ranks)
        identity = {
            "samples": len(reader),
            "batch_size": self.batch_size,
            "seed": seed,
            "order": self._schedule.order.name,
            "drop_last": bool(drop_last),
        }
        self._cursor = Cursor(self._schedule, identity, skip_bad)
        self._own_device = self._device = None if device is None else ranks._own_device(torch.device(device))
        self._collated = collate_fn is not None
        custom = [BatchStage(x, collated=self._collated) for x in as_stages(stages, taken=_OWN_STAGES)]
        memory, counts = byte_count("memory", memory), Workers(workers, ranks._cores)
        # A user's stage has its workers, retries and timeout per batch, and skipping is per batch too.
        self._pace = Pace(grouping=not (custom or counts.inline or skip_bad), memory=memory)
        transform = Transforming(reader, transforms, seed, collate_fn, self._pace)
        ranks._meetings.agree(
            "making a Loader", {**identity, "store": describe_store(store), "skip_bad": skip_bad}
        )
        chunk_wise = isinstance(order, ByChunk)
        leases = lease_caches(reader, store, ranks, counts, chunk_wise=chunk_wise, tolerant=skip_bad > 0)
        self._assembly = Assembly(
            reader, leases, transform, counts, self._pace, self._schedule, ranks, skip_bad
        )
        wired = [
            *self._assembly.stages,
            *custom,
            Stage(transfer(self._device, ranks.size, collated=self._collated), name="transfer", capacity=1),
        ]
        self._wiring = Wiring("order", wired, memory=memory, remedies=_REMEDIES, lockstep=counts.inline)

    @property
    def batch_size(self) -> int:
        """The samples in a full batch, over all ranks."""
        return self._schedule.batch_size

    def __len__(self) -> int:
        """The batches in an epoch."""
        return self._schedule.steps

    def __iter__(self) -> Iterator[Any]:
        with closing(self._deliveries()) as deliveries:
            for delivery in deliveries:
                yield delivery.batch

    @asynccontextmanager
    async def open(self) -> AsyncIterator[AsyncIterable[Any]]:
        """Run on the caller's Trio loop: `async with loader.open() as batches: async for batch in batches`.

        Each `async for` is a new epoch. Leaving the block, also by cancellation, stops every stage.
        """
        clock = trio.lowlevel.current_clock().current_time

        def new_feed(start: Position) -> TrioFeed:
            return TrioFeed(self._new_run(start, clock), start, self._schedule, self._pace)

        self._use_device(None)
        async with plain_nursery() as nursery:
            epochs = TrioEpochs(self._cursor, new_feed, nursery)
            yield epochs
            await epochs.stop()

    def peek(self) -> Any:
        """The batch that the next loop would begin with. The loader does not move."""
        self._use_device(None)
        # A user's stage that is a context manager must not be entered twice over.
        if any(isinstance(stage, BatchStage) for stage in self._wiring.stages):
            self.close()
        run = Run(self._wiring, [self._schedule.parcel(self._cursor.next_start, 1)], time.perf_counter)
        with closing(Handoff(run)) as shipments:
            return next(shipments).deliveries[0].batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop epoch `epoch`. If a state was just loaded in that epoch, its step is kept."""
        self._cursor.set_epoch(whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as a small JSON-able dict."""
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop continue where `state` was taken, and drop what was prefetched."""
        self._cursor.load(state)
        self._assembly.remember_skipped(self._cursor.skipped)
        self.close()

    def statistics(self) -> Statistics:
        """A snapshot of every stage's throughput over all loops so far, with the stage that limits it."""
        return self._wiring.statistics()

    def close(self) -> None:
        """Drop what was prefetched for the next epoch and leave the reader. A later loop starts anew."""
        feed, self._parked = self._parked, None
        if feed is not None:
            feed.handoff.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _deliveries(self, device: torch.device | None = None) -> Generator[Delivery, None, None]:
        """One epoch, or the rest of one. `device` is for a loader that was given none."""
        self._use_device(device)
        loop = object()
        feed = self._feed_at(self._cursor.begin(loop))
        last = False
        try:
            while not last:
                delivery = feed.take()
                self._cursor.advance(loop, feed.position, delivery.skipped)
                last = delivery.last
                yield delivery
        finally:
            if last and not feed.run.lockstep:
                feed.run.stopwatch.pause()
                self.close()
                self._parked = feed
            else:
                feed.handoff.close()

    def _feed_at(self, start: Position) -> PlainFeed:
        feed = self._parked
        if feed is not None and feed.position == start and feed.handoff.alive:
            self._parked = None
            feed.run.stopwatch.resume()
            return feed
        self.close()
        return PlainFeed(self._new_run(start, time.perf_counter), start, self._schedule, self._pace)

    def _new_run(self, start: Position, clock: Callable[[], float]) -> Run:
        return self._wiring.new_run(self._schedule.parcels(start, self._pace.batches_per_parcel), clock)

    def _use_device(self, fallback: torch.device | None) -> None:
        device = self._own_device or (fallback if fallback is None or fallback.type != "cpu" else None)
        if device != self._device:
            self.close()
            self._device = device
            *before, last = self._wiring.stages
            self._wiring.stages = [
                *before,
                altered(last, work=transfer(device, self._ranks.size, collated=self._collated)),
            ]


def _order(reader: Any, order: ByChunk | None, shuffle: bool, seed: int) -> Order:
    if len(reader) == 0:
        raise ValueError("the reader has no samples, so there is nothing to load")
    if order is None:
        return Shuffled(len(reader), seed) if shuffle else Sequential(len(reader))
    if not isinstance(order, ByChunk):
        raise TypeError(f"order must be ByChunk() or None, not {order!r}")
    return order._bind(reader, seed)
