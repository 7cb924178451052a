"""Taking batches from a loader, in a way that lets a signal end the pass although a reader is stuck."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count

import numpy as np
import torch

from ...pipeline._internal import hurry
from ...stages import Loader
from ...stages._internal import Delivery, Form, core_of, first_missing
from .._reporting import Timesheet
from .._resuming._finite import missing_values
from .._state._context import Context, record_of
from .._team._signals import Signals
from .._team._team import Team


class Intake:
    """One loader, as a trainer draws on it."""

    def __init__(self, loader: Loader, device: torch.device) -> None:
        self.loader = loader
        self.core = core_of(loader)
        self._device = device
        #: Whether it is in the middle of a pass.
        self.in_use = False

    def restart(self) -> None:
        """Go to the first batch of the first epoch. `set_epoch` would keep a step that was just loaded."""
        self.core.move({**self.loader.state_dict(), "epoch": 0, "step": 0})

    @contextmanager
    def resting_after(self) -> Iterator[None]:
        """Leave nothing prefetching. The loader's worker processes stay for the next pass or call."""
        try:
            yield
        finally:
            self.core.rest()

    @contextmanager
    def open(self, sheet: Timesheet, signals: Signals, voters: Team | None = None) -> Iterator["Batches"]:
        """One epoch, or the rest of one."""
        self.in_use = True
        try:
            with closing(self.core.deliveries(self._device)) as deliveries, sheet.pausing(self.core.untimed):
                yield Batches(sheet.timed(deliveries), signals, voters)
        finally:
            self.in_use = False

    def refuse_missing_values(self, context: Context) -> None:
        """Trace a loss of NaN to a missing value. Whoever fills them in or masks them has a real loss."""
        # The total, since the mean is also NaN when everything was masked.
        if math.isnan(record_of(context).metrics.total("loss")) and (
            place := first_missing(self.core.reader)
        ):
            raise ValueError(f"The {context.mode} loss is NaN. {missing_values(place)}")


class Batches:
    """The deliveries of one pass. After a signal, a long wait for one ends the pass early.

    With `voters`, no rank goes on before all have their batch, so the last step can be saved if one never
    does. Without, each rank gives up by itself.
    """

    def __init__(self, deliveries: Iterator[Delivery], signals: Signals, voters: Team | None) -> None:
        self._deliveries = deliveries
        self._signals = signals
        self._voters = voters
        #: Whether the wait for the next batch may be given up. A vote clears it, since it costs a collective.
        self.may_give_up = True
        self.gave_up = False

    def __iter__(self) -> Iterator[Delivery]:
        while True:
            delivery = self._unless_stuck() if self.may_give_up else next(self._deliveries, None)
            if delivery is None:
                return
            self._signals.show_life()
            yield delivery

    def padded(self, steps: int | None) -> Iterator[Delivery]:
        """After giving up, empty batches follow, so that this rank takes part in the others' sums."""
        taken = 0
        for delivery in self:
            taken += 1
            yield delivery
        if self.gave_up:
            for missed in count(taken) if steps is None else range(taken, steps):
                yield Delivery(None, np.empty(0, np.int64), 0, missed, 0, Form.MAPPING, [], [], {})

    def _unless_stuck(self) -> Delivery | None:
        delivery, self.gave_up = self._signals.next_unless_stuck(self._deliveries)
        if self._voters is not None:
            self.may_give_up = False
            self.gave_up = self._voters.anyone(self.gave_up, "waiting for every rank's batch")
            if self.gave_up:
                hurry()
                return None
        return delivery
