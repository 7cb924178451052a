"""Cutting an order into batches, and batches into parcels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ._order import Order
from ._parcel import Parcel

#: The order is worked out for about this many samples at a time, since each call has a fixed cost.
_SAMPLES_AT_ONCE = 16384


class Position(NamedTuple):
    """Where a batch stands."""

    epoch: int
    step: int


@dataclass(frozen=True)
class Schedule:
    order: Order
    batch_size: int
    drop_last: bool

    @property
    def steps(self) -> int:
        """The batches in an epoch."""
        full, rest = divmod(self.order.size, self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def after(self, position: Position) -> Position:
        epoch, step = position
        return Position(epoch, step + 1) if step + 1 < self.steps else Position(epoch + 1, 0)

    def parcel(self, start: Position, count: int) -> Parcel:
        """An empty parcel for `count` batches from `start`, or as many as the epoch has left."""
        first = start.step * self.batch_size
        end = min(min(start.step + count, self.steps) * self.batch_size, self.order.size)
        starts = range(first, end, self.batch_size)
        sizes = [min(self.batch_size, end - batch) for batch in starts]
        positions = np.arange(first, end, dtype=np.int64)
        bounds = [*(batch - first for batch in starts), end - first]
        return Parcel(*start, bounds, sizes, positions, self.order.at(start.epoch, positions))

    def parcels(self, start: Position, batches_per_parcel: Callable[[], int]) -> Iterator[Parcel]:
        """Parcels from `start` on, epoch after epoch, without end."""
        while True:
            block = self.parcel(start, max(1, _SAMPLES_AT_ONCE // self.batch_size))
            done, total = 0, len(block.global_sizes)
            while done < total:
                end = min(total, done + batches_per_parcel())
                yield block.part(done, end)
                done = end
            start = self.after(Position(start.epoch, start.step + total - 1))
