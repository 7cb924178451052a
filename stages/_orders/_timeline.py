"""Where each step of a run begins in its epoch's order, when resumes have changed the batch size."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias

#: A mixture's stages: each one's first step, counted over all epochs, and each part's share.
Stages: TypeAlias = tuple[tuple[int, tuple[float, ...]], ...]


class Leg(NamedTuple):
    """A batch size, and the step from which it holds. Steps count on, so each names one batch for good."""

    epoch: int
    step: int
    batch_size: int
    #: Where that step begins in the epoch's order.
    position: int = 0


@dataclass(frozen=True)
class Timeline:
    """All that a resume may change of an order. It does not depend on the ranks."""

    #: The positions in an epoch.
    size: int
    drop_last: bool
    legs: tuple[Leg, ...]
    stages: Stages = ()

    def leg_at(self, epoch: int, step: int) -> Leg:
        """The leg that holds there, from no earlier than that epoch's start."""
        for leg in reversed(self.legs):
            if leg[:2] <= (epoch, step):
                break
        return leg if leg.epoch == epoch else Leg(epoch, 0, leg.batch_size)

    def position(self, epoch: int, step: int) -> int:
        leg = self.leg_at(epoch, step)
        return leg.position + (step - leg.step) * leg.batch_size

    def steps(self, epoch: int, least: int = 1) -> int:
        """The batches in an epoch, if a last one needs `least` samples."""
        leg = self.leg_at(epoch, self.size)
        full, rest = divmod(self.size - leg.position, leg.batch_size)
        return leg.step + full + (rest >= least and not self.drop_last)

    def samples(self, epoch: int) -> int:
        return self.position(epoch, self.steps(epoch)) if self.drop_last else self.size

    def steps_before(self, epoch: int) -> int:
        return self._total(self.steps, epoch)

    def samples_before(self, epoch: int, step: int) -> int:
        return self._total(self.samples, epoch) + self.position(epoch, step)

    def _total(self, count: Callable[[int], int], epochs: int) -> int:
        changes = {x for leg in self.legs for x in (leg.epoch, leg.epoch + 1) if x < epochs}
        return sum(count(first) * (end - first) for first, end in pairwise([*sorted(changes), epochs]))

    def place(self, step: int) -> tuple[int, int]:
        """The epoch of a step that is counted over all epochs, and the step within it."""
        epoch = bisect_right(range(step + 1), step, key=self.steps_before) - 1
        return epoch, step - self.steps_before(epoch)

    def changed(self, epoch: int, step: int, batch_size: int) -> Self:
        """The same before that step, and with this batch size from there on."""
        legs = [leg for leg in self.legs if leg[:2] < (epoch, step)]
        if not legs or legs[-1].batch_size != batch_size:
            legs.append(Leg(epoch, step, batch_size, self.position(epoch, step)))
        return replace(self, legs=tuple(legs))
