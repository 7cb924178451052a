"""Cutting an order into batches, and batches into parcels."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import GATE, Threads
from ...store import Ranks
from .._data._columns import Indices
from .._data._parcel import Parcel
from .._fetching._pace import Pace
from .._orders import Order

#: The order is worked out for about this many samples at a time, since each call has a fixed cost.
_SAMPLES_AT_ONCE = 16384
_BATCHES_AT_ONCE = 1024
#: The loop waits for the first call.
_BATCHES_AT_FIRST = 16


class Position(NamedTuple):
    """Where a batch stands."""

    epoch: int
    step: int

    def next(self, steps: int | None) -> "Position":
        """The position after this one, in epochs of `steps` batches."""
        return Position(self.epoch + 1, 0) if self.step + 1 == steps else Position(self.epoch, self.step + 1)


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
        """The batches in an epoch."""
        full, rest = divmod(self.order.size, self.batch_size)
        return full + (rest >= (self.ranks if self.fills_ranks else 1) and not self.drop_last)

    def size(self, step: int) -> int:
        """The samples in a batch, over all ranks."""
        takes_rest = step + 1 == self.steps and not self.drop_last
        return self.order.size - step * self.batch_size if takes_rest else self.batch_size

    def parcel(self, start: Position, count: int) -> Parcel:
        """An empty parcel for `count` batches from `start`, or as many as the epoch has left."""
        end = min(start.step + count, self.steps)
        starts = range(start.step * self.batch_size, end * self.batch_size, self.batch_size)
        sizes = [self.batch_size] * (len(starts) - 1) + [self.size(end - 1)]
        shares = {size: self._places(size) for size in set(sizes)}
        positions = np.concatenate([batch + shares[size] for batch, size in zip(starts, sizes, strict=True)])
        bounds = [0, *accumulate(len(shares[size]) for size in sizes)]
        stand_ins = [size <= self.rank for size in sizes]
        indices = self.order.at(start.epoch, positions)
        return Parcel(*start, bounds, sizes, stand_ins, positions, indices, batch_size=self.batch_size)

    def _places(self, size: int) -> Indices:
        """This rank's places in a batch of `size`, or the place of a stand-in if it has none."""
        return np.arange(self.rank, size, self.ranks) if self.rank < size else np.array([self.rank % size])

    @property
    def _steps_at_once(self) -> int:
        return max(1, min(_SAMPLES_AT_ONCE // self.share, _BATCHES_AT_ONCE))

    def batches(self, start: Position) -> Iterator[Parcel]:
        """A parcel for each batch from `start` to the end of its epoch."""
        for step in range(start.step, self.steps, self._steps_at_once):
            block = self.parcel(Position(start.epoch, step), self._steps_at_once)
            yield from (block.part(number, number + 1) for number in range(len(block.global_sizes)))

    async def parcels(self, start: Position, pace: Pace, *, gated: bool) -> AsyncIterator[Any]:
        """Parcels from `start` on, without end. If `gated`, each further epoch waits for its loop."""
        first_epoch, left_in_it = start.epoch, self.steps - start.step
        steps = min(self._steps_at_once, _BATCHES_AT_FIRST)
        async with Threads("order", 1) as thread:
            while True:
                block = await thread.run(self.parcel, start, steps)
                steps, done, total = self._steps_at_once, 0, len(block.global_sizes)
                while done < total:
                    if gated:
                        count = pace.batches_from_cold(start.step + done, self.steps - start.step - done)
                    else:
                        # Many loaders have one epoch only, so little is read for a second until it begins.
                        in_doubt = start.epoch > first_epoch and pace.consumed <= left_in_it
                        count = 1 if in_doubt else pace.batches_per_parcel()
                    end = min(total, done + count)
                    yield block.part(done, end)
                    done = end
                start = Position(start.epoch, start.step + total - 1).next(self.steps)
                if gated and not start.step:
                    yield GATE


def make_schedule(order: Order, batch_size: int, drop_last: bool, ranks: Ranks) -> Schedule:
    if drop_last and order.size < batch_size:
        raise ValueError(
            f"drop_last=True would drop all {order.size:,} samples, since they do not fill one batch of "
            f"{batch_size:,}; use a smaller batch_size"
        )
    return Schedule(order, batch_size, bool(drop_last), ranks.rank, ranks.size)
