"""The pipeline from a reader to batches."""

import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, nullcontext
from copy import deepcopy
from typing import Any, Never, Self

import torch
import trio
from numpy.typing import ArrayLike

from ...pipeline import Stage, Statistics
from ...pipeline._internal import (
    DEFAULT_MEMORY,
    Handoff,
    Run,
    Wiring,
    as_stages,
    byte_count,
    plain_nursery,
    whole_number,
)
from ...store import Ranks, world
from ...store._internal import group_of
from .._data._batch import Delivery
from .._fetching._pace import Pace
from .._fetching._persistence import persistence_for
from .._fetching._stores import StoreSetting
from .._fetching._workers import Workers, WorkersSetting
from .._orders import ByChunk, ByLength, Weighted
from .._processes import Hold, Pool
from .._transfer import Transfer
from .._views._view import as_reader
from ._advice import advisor_for
from ._batch_stages import BatchStage, Collate
from ._feeds import PlainFeed, TrioEpochs, TrioFeed
from ._from_torch import compare_subsets, refuse_arguments, refuse_data_loader
from ._indexed import ReaderSupply
from ._on_processes import supply_on_processes
from ._parking import park, unpark
from ._schedule import Position
from ._streams import StreamSupply, is_stream
from ._supply import Options, Supply

_OWN_STAGES = ("order", "read", "exchange", "transform", "transfer", "compute")


class Loader:
    """Batches of a reader's samples, read and transformed ahead of the loop that takes them.

    Each loop over it is a new epoch. The samples of a batch and their random transforms depend only on the
    seed, the epoch and the step.

    Args:
        reader: An object with `__len__` and either `read(indices)` or `__getitem__(index)`, plain or async;
            an array, or a dict or tuple of arrays; or this rank's stream, an iterable with no length.
        batch_size: The samples in a batch, over all ranks.
        shuffle: Whether each epoch has a random order of its own.
        seed: Fixes the order and the transforms' randomness.
        order: Replaces the shuffle: `Weighted`, `ByLength`, `ByChunk`, a list of indices, or a pure function
            of (seed, epoch, step) that returns that global batch's indices.
        shuffle_buffer: For a stream, how many of a rank's samples are shuffled together.
        transforms: Built-in transforms, `PerSample` functions and functions of a batch, applied in turn.
        collate_fn: Makes a batch from the list of its samples, as in torch.
        stages: Further `Stage`s after the transforms. Each gets and returns one batch: a dict of arrays, or
            what `collate_fn` made.
        store: A `DataStore` that keeps the samples, or None. `"auto"` keeps those of a built-in file
            reader if they fit in memory.
        device: Where to put the tensors. On a GPU they are ready for the stream that is current in the loop.
        drop_last: Whether to leave out a last batch that is short.
        skip_bad: How many distinct unreadable samples may be left out. Each is named in the log.
        timeout: Seconds after which one call to the reader counts as having raised `TimeoutError`.
        retries: How often a call to the reader that raises is made again, after a pause that doubles.
        workers: How many reads and transforms run at once: one number, or `{"read": n, "transform": m}`.
            With 0, everything runs on the loop's own thread when a batch is asked for, for debugging.
        processes: How many worker processes run your reader, the transforms and `collate_fn`, for code that
            holds the GIL. With 0 they run on threads.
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
        order: ByChunk | ByLength | Weighted | ArrayLike | Callable[[int, int, int], ArrayLike] | None = None,
        shuffle_buffer: int = 0,
        transforms: Iterable[Any] = (),
        collate_fn: Collate | None = None,
        stages: Iterable[Stage | Callable[[Any], Any]] = (),
        store: StoreSetting = "auto",
        device: torch.device | str | int | None = None,
        drop_last: bool = False,
        skip_bad: int = 0,
        timeout: float | None = None,
        retries: int = 0,
        workers: WorkersSetting = "auto",
        processes: int = 0,
        memory: int = DEFAULT_MEMORY,
        ranks: Ranks | None = None,
        **refused: Never,
    ) -> None:
        refuse_arguments(refused, Loader.__init__.__kwdefaults__ or ())
        refuse_data_loader(reader)
        self._parked: PlainFeed | None = None
        #: Keeps the worker processes for the next loop, also where that needs a new run.
        self._hold = Hold()
        #: The feed of the latest loop that has not ended.
        self._looping: PlainFeed | None = None
        self._ranks = ranks = ranks or world()
        self._own_device = None if device is None else group_of(ranks).own_device(named_device(device))
        collated = collate_fn is not None
        custom = [BatchStage(x, collated=collated) for x in as_stages(stages, taken=_OWN_STAGES)]
        self._transforms_come_last = not (collated or custom)
        memory, counts = byte_count("memory", memory), Workers(workers, group_of(ranks).cores)
        self._options = options = Options(
            batch_size=whole_number("batch_size", batch_size, 1),
            shuffle=shuffle,
            seed=group_of(ranks).mixed(whole_number("seed", seed, 0)),
            order=order,
            shuffle_buffer=whole_number("shuffle_buffer", shuffle_buffer, 0),
            transforms=transforms,
            collate_fn=collate_fn,
            store=store,
            drop_last=bool(drop_last),
            skip_bad=whole_number("skip_bad", skip_bad, 0),
            persistence=persistence_for(timeout, retries, stream=is_stream(reader), inline=counts.inline),
            workers=counts,
            processes=whole_number("processes", processes, 0),
            ranks=ranks,
            # A user's stage has its workers, retries and timeout per batch, and skipping is per batch too.
            pace=Pace(grouping=not (custom or counts.inline or skip_bad), memory=memory),
        )
        self._dataset = reader
        self._reader = reader if is_stream(reader) else as_reader(reader)
        compare_subsets(self._reader, ranks)
        supply, self._pool = _supply_for(self._reader, options)
        self._supply, self._cursor, self._steps = supply, supply.cursor, supply.steps
        self._transfer = Transfer(ranks.size, memory, collated=collated)
        advisor = advisor_for(self._reader, options, supply)
        wired = [*supply.stages, *custom, self._transfer.stage()]
        del supply.stages  # they refer to the supply, and a cycle would keep a dropped loader's store
        self._wiring = Wiring(
            supply.source_name, wired, memory=memory, advisor=advisor, lockstep=counts.inline
        )

    @property
    def dataset(self) -> Any:
        """The reader as it was given, under the name that torch's `DataLoader` has for it."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The samples in a full batch, over all ranks."""
        return self._options.batch_size

    def __len__(self) -> int:
        """The batches in an epoch."""
        if self._steps is None:
            raise TypeError("a loader over a stream has no length")
        return self._steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        with closing(self._deliveries(mark_last=False)) as deliveries:
            for delivery in deliveries:
                yield delivery.batch

    @asynccontextmanager
    async def open(self) -> AsyncIterator[AsyncIterable[Any]]:
        """Run on the caller's Trio loop: `async with loader.open() as batches: async for batch in batches`.

        Each `async for` is a new epoch. Leaving the block, also by cancellation, stops every stage.
        """
        clock = trio.lowlevel.current_clock().current_time

        def new_feed(start: Position) -> TrioFeed:
            self._use_device(None)
            run = self._new_run(start, clock)
            return TrioFeed(run, self._transfer.route, start, self._steps, self._options.pace)

        async with self._pool.held() if self._pool else nullcontext(), plain_nursery() as nursery:
            epochs = TrioEpochs(self._cursor, new_feed, nursery)
            yield epochs
            await epochs.stop()

    def peek(self) -> Any:
        """The batch that the next loop would begin with. The loader does not move."""
        with self._hold.keeping(self._pool):
            return self._next_batch()

    def _next_batch(self) -> Any:
        self._use_device(None)
        start = self._cursor.next_start
        if not isinstance(self._supply, ReaderSupply):
            # A stream's samples cannot be drawn again, so its run waits for the next loop.
            feed = self._feed_at(start)
            if (first := feed.peek()) is None:
                raise ValueError("the stream has no more samples, so there is no batch to show")
            self._parked = feed
            return deepcopy(first.batch)
        # A user's stage that is a context manager must not be entered twice over.
        if any(isinstance(stage, BatchStage) for stage in self._wiring.stages):
            self._rest()
        run = Run(self._wiring, [self._supply.schedule.parcel(start, 1)], time.perf_counter)
        with closing(Handoff(run)) as shipments:
            (first,) = next(shipments).deliveries
        self._transfer.route.hand_over(first)
        return first.batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop epoch `epoch`. If a state was just loaded in that epoch, its step is kept."""
        self._cursor.set_epoch(whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, as a small JSON-able dict."""
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop continue where `state` was taken, and drop what was prefetched."""
        self._cursor.load(state)
        if self._supply.rewinds:
            self._rest()

    def statistics(self) -> Statistics:
        """A snapshot of every stage's throughput over all loops so far, with the stage that limits it."""
        return self._wiring.statistics()

    def close(self) -> None:
        """Drop what was prefetched, leave the reader and end worker processes. A later loop starts anew."""
        with self._hold:
            self._rest()

    def _rest(self) -> None:
        """`close`, but worker processes stay, since they take seconds to start."""
        feed, self._parked = self._parked, None
        if feed is not None:
            feed.handoff.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _deliveries(
        self, device: torch.device | None = None, *, mark_last: bool = True
    ) -> Generator[Delivery, None, None]:
        """One epoch, or the rest of one. `device` is for a loader that was given none."""
        with self._hold.keeping(self._pool):
            yield from self._epoch(device, mark_last)

    @property
    def _next_is_ready(self) -> bool:
        """Whether the loop of `_deliveries` would get its next batch without waiting."""
        return self._looping is not None and self._looping.ready

    def _epoch(self, device: torch.device | None, mark_last: bool) -> Generator[Delivery, None, None]:
        self._use_device(device)
        loop = object()
        feed = self._looping = self._feed_at(self._cursor.begin(loop))
        last = False
        try:
            while not last:
                if self._supply.exclusive and self._looping is not feed:
                    raise RuntimeError(
                        "another loop or a peek has taken over this stream, so this loop would miss samples. "
                        "Peek before the loop, and give loops that overlap a stream each."
                    )
                delivery = feed.take(mark_last=mark_last)
                self._cursor.advance(loop, feed.position, delivery)
                if delivery is None:
                    return
                last = delivery.last
                yield delivery
        finally:
            if self._looping is feed:
                self._looping = None
            if last and self._steps is not None and not feed.run.lockstep and feed.handoff.alive:
                feed.run.stopwatch.pause()
                self._rest()
                self._parked = feed
                park(feed.handoff)
            else:
                feed.handoff.close()

    def _feed_at(self, start: Position) -> PlainFeed:
        feed = self._parked
        # A stream's run may have reached its end, with the batches still waiting in the feed.
        usable = feed is not None and (feed.handoff.alive or (self._steps is None and feed.run.finished))
        if feed is not None and unpark(feed.handoff) and usable and feed.position == start:
            self._parked = None
            feed.run.stopwatch.resume()
            return feed
        self._rest()
        run = self._new_run(start, time.perf_counter)
        return PlainFeed(run, self._transfer.route, start, self._steps, self._options.pace)

    def _new_run(self, start: Position, clock: Callable[[], float]) -> Run:
        if self._supply.exclusive:
            self._rest()
            feed, self._looping = self._looping, None
            if feed is not None:
                feed.handoff.close()
        return self._wiring.new_run(self._supply.parcels(start), clock)

    def _use_device(self, fallback: torch.device | None) -> None:
        """Choose where the next loop's batches go."""
        device = self._own_device or fallback
        device = None if device is None or device.type == "cpu" else device
        self._transfer.aim_at(device)
        self._supply.transform.defers = device is not None and self._transforms_come_last
        if self._parked is not None and self._parked.route.device != device:
            if self._supply.rewinds:
                self._rest()
            else:
                self._parked.route.device = device


def _supply_for(reader: Any, options: Options) -> tuple[Supply, Pool | None]:
    if options.processes and (found := supply_on_processes(reader, options)) is not None:
        return found
    return (StreamSupply if is_stream(reader) else ReaderSupply)(reader, options), None


def named_device(given: torch.device | str | int) -> torch.device:
    try:
        device = torch.device(given)
    except RuntimeError:
        if not isinstance(given, str):
            raise
        raise ValueError(f"device={given!r} is unknown to torch. Pass 'cuda', 'cuda:N' or 'cpu'.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={given!r} needs a GPU, and torch finds none. Leave out device=.")
    return device
