"""What a trainer lends to its loops."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from ...stages import Loader
from ...stages._internal import Delivery, core_of
from ...store import world
from ...store._internal import RollCall, group_of
from .._metrics._means import Metrics, SharedMetrics
from .._metrics._tallies import Tallies
from .._reporting import Reporter
from .._resuming._run_state import Run
from .._state._callback import Callback, hooks_in_use
from .._state._context import Context
from .._state._precision import Precision
from .._team._team import Team

if TYPE_CHECKING:
    from .._trainer import Trainer

#: How many batches' metrics are summed over the ranks at once when no callback can read them in between.
_BATCHES_PER_SUM = 16


@dataclass(frozen=True)
class Setup:
    trainer: "Trainer"
    loaders: Mapping[str, Loader]
    callbacks: Sequence[Callback]
    device: torch.device
    precision: Precision
    seed: int
    accumulate: int
    run: Run
    reporter: Reporter
    team: Team
    #: The loaders that are in the middle of a pass.
    in_use: set[Loader] = field(default_factory=set)

    @contextmanager
    def deliveries(self, loader: Loader) -> Iterator[Iterator[Delivery]]:
        self.in_use.add(loader)
        try:
            with closing(core_of(loader).deliveries(self.device)) as deliveries:
                ending = group_of(world()).ending
                yield self.reporter.timed(_with_pulse(deliveries, ending.roll_call) if ending else deliveries)
        finally:
            self.in_use.discard(loader)

    def has_hook(self, *hooks: str) -> bool:
        return not set(hooks).isdisjoint(hooks_in_use(self.callbacks))

    def new_metrics(self, context: Context) -> Metrics:
        model = context.model
        tallies = Tallies(model._metrics, self.team, self.device) if model._metrics else None
        if not self.team.several:
            return Metrics(model._objective, tallies)
        watched = self.has_hook("on_batch_begin", "on_backward_end", "on_batch_end")
        return SharedMetrics(model._objective, tallies, self.team, 1 if watched else _BATCHES_PER_SUM)

    def call(self, hook: str, context: Context) -> None:
        context.trainer = self.trainer
        for callback in self.callbacks:
            getattr(callback, hook)(context)


def _with_pulse(deliveries: Iterator[Delivery], roll_call: RollCall) -> Iterator[Delivery]:
    """Tell the roll call of each batch, so that it can tell a rank that is busy from one that is stuck."""
    for delivery in deliveries:
        roll_call.pulse = time.monotonic()
        yield delivery


@contextmanager
def resting_after(loader: Loader) -> Iterator[None]:
    """Leave nothing prefetching. The loader's worker processes stay for the next pass or call."""
    try:
        yield
    finally:
        core_of(loader).rest()


def restart(loader: Loader) -> None:
    """Go to the first batch of the first epoch. `set_epoch` would keep the step of a state just loaded."""
    loader.load_state_dict({**loader.state_dict(), "epoch": 0, "step": 0})
