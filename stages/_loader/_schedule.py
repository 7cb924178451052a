"""Cutting an order into batches, and batches into parcels."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import GATE, Threads
from ...store import Ranks
from .._data._columns import Indices
from .._data._parcel import Parcel
from .._fetching._pace import Pace
from .._orders import Leg, Order, Timeline

#: The order is worked out for about this many samples at a time, since each call has a fixed cost.
_SAMPLES_AT_ONCE = 16384
_BATCHES_AT_ONCE = 1024
#: The loop waits for the first call.
_BATCHES_AT_FIRST = 16


class Position(NamedTuple):
    """Where a batch stands."""

    epoch: int
    step: int


@dataclass(frozen=True)
class Schedule:
    order: Order
    batch_size: int
    drop_last: bool
    #: Rank r of P has the positions r, r+P and so on of each batch.
    rank: int
    ranks: int
    #: Whether a last batch that would leave a rank no sample is joined to the one before.
    fills_ranks: bool = False
    #: The run's timeline, if a state has told of it. Its last batch size is `batch_size`.
    told: Timeline | None = None

    @cached_property
    def timeline(self) -> Timeline:
        legs = (Leg(0, 0, self.batch_size),)
        return self.told or Timeline(self.order.size, self.drop_last, legs, self.order.stages)

    def following(self, timeline: Timeline) -> "Schedule":
        if timeline == self.told:
            return self
        along = self.order.along
        order = self.order._replace(at=along(timeline)) if along else self.order
        return replace(self, order=order, told=timeline)

    @property
    def share(self) -> int:
        """The most samples that a rank has of one batch."""
        return -(-self.batch_size // self.ranks)

    @property
    def samples(self) -> int:
        """About how many a rank has of an epoch."""
        return -(-self.order.size // self.ranks)

    @property
    def steps(self) -> int:
        """The batches in an epoch that has `batch_size` from its start."""
        return self.steps_in(self.timeline.legs[-1].epoch + 1)

    def steps_in(self, epoch: int) -> int:
        return self.timeline.steps(epoch, self.ranks if self.fills_ranks else 1)

    def after(self, start: Position, count: int = 1) -> Position:
        """The position after `count` batches, which must lie in one epoch."""
        epoch, step = start.epoch, start.step + count
        return Position(epoch + 1, 0) if step == self.steps_in(epoch) else Position(epoch, step)

    def span(self, epoch: int, step: int) -> range:
        """A batch's positions in the order, over all ranks."""
        first = self.timeline.position(epoch, step)
        takes_rest = step + 1 == self.steps_in(epoch) and not self.drop_last
        return range(first, self.order.size if takes_rest else self.timeline.position(epoch, step + 1))

    def size(self, step: int) -> int:
        """The samples over all ranks in one of `steps` batches."""
        return len(self.span(self.timeline.legs[-1].epoch + 1, step))

    def end_of(self, start: Position) -> int:
        """The step at which the epoch ends, or before that its batch size changes."""
        changes = [x.step for x in self.timeline.legs if x.epoch == start.epoch and x.step > start.step]
        return min([self.steps_in(start.epoch), *changes])

    def parcel(self, start: Position, count: int) -> Parcel:
        """An empty parcel for `count` batches from `start`, or as many as come before `end_of(start)`."""
        end = min(start.step + count, self.end_of(start))
        leg, last = self.timeline.leg_at(*start), self.span(start.epoch, end - 1)
        starts = range(self.timeline.position(*start), last.start + 1, leg.batch_size)
        sizes = [leg.batch_size] * (len(starts) - 1) + [len(last)]
        shares = {size: self._places(size) for size in set(sizes)}
        positions = np.concatenate([batch + shares[size] for batch, size in zip(starts, sizes, strict=True)])
        bounds = [0, *accumulate(len(shares[size]) for size in sizes)]
        stand_ins = [size <= self.rank for size in sizes]
        rows = positions, self.order.at(start.epoch, positions)
        return Parcel(*start, bounds, sizes, stand_ins, *rows, batch_size=leg.batch_size, origin=leg.position)

    def indices(self, epoch: int, step: int) -> Indices:
        """Those of a global batch. Steps beyond the epoch's end count on into the next epochs."""
        if step >= self.steps_in(epoch):
            epoch, step = self.timeline.place(self.timeline.steps_before(epoch) + step)
        if step >= self.steps_in(epoch):  # its samples have joined the batch before
            return np.empty(0, np.int64)
        span = self.span(epoch, step)
        return self.order.at(epoch, np.arange(span.start, span.stop))

    def _places(self, size: int) -> Indices:
        """This rank's places in a batch of `size`, or the place of a stand-in if it has none."""
        return np.arange(self.rank, size, self.ranks) if self.rank < size else np.array([self.rank % size])

    @property
    def _steps_at_once(self) -> int:
        return max(1, min(_SAMPLES_AT_ONCE // self.share, _BATCHES_AT_ONCE))

    def batches(self, start: Position) -> Iterator[Parcel]:
        """A parcel for each batch from `start` to the end of its epoch."""
        epoch = start.epoch
        while start.epoch == epoch:
            block = self.parcel(start, self._steps_at_once)
            start = self.after(start, len(block.global_sizes))
            yield from (block.part(number, number + 1) for number in range(len(block.global_sizes)))

    async def parcels(self, start: Position, pace: Pace, *, gated: bool) -> AsyncIterator[Any]:
        """Parcels from `start` on, without end. If `gated`, each further epoch waits for its loop."""
        first_epoch, left_in_it = start.epoch, self.steps_in(start.epoch) - start.step
        steps = min(self._steps_at_once, _BATCHES_AT_FIRST)
        async with Threads("order", 1) as thread:
            while True:
                block = await thread.run(self.parcel, start, steps)
                steps, done, total = self._steps_at_once, 0, len(block.global_sizes)
                while done < total:
                    if gated:
                        step = start.step + done
                        count = pace.batches_from_cold(step, self.steps_in(start.epoch) - step)
                    else:
                        # Many loaders have one epoch only, so little is read for a second until it begins.
                        in_doubt = start.epoch > first_epoch and pace.consumed <= left_in_it
                        count = 1 if in_doubt else pace.batches_per_parcel()
                    end = min(total, done + count)
                    yield block.part(done, end)
                    done = end
                start = self.after(start, total)
                if gated and not start.step:
                    yield GATE


def make_schedule(order: Order, batch_size: int, drop_last: bool, ranks: Ranks) -> Schedule:
    if drop_last and order.size < batch_size:
        raise ValueError(
            f"drop_last=True would drop all {order.size:,} samples, since they do not fill one batch of "
            f"{batch_size:,}; use a smaller batch_size"
        )
    schedule = Schedule(order, batch_size, bool(drop_last), ranks.rank, ranks.size)
    return schedule.following(schedule.timeline)
