"""What a trainer lends to its loops."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import torch

from ..stages._batch import Delivery
from ..stages._loader import Loader
from ._callback import Callback
from ._context import Context
from ._reporter import Reporter
from ._run import Run
from ._values import Term, as_terms


@dataclass(frozen=True)
class Setup:
    loaders: Mapping[str, Loader]
    callbacks: Sequence[Callback]
    device: torch.device
    seed: int
    accumulate: int
    run: Run
    reporter: Reporter
    #: The loaders that are in the middle of a pass.
    in_use: set[Loader] = field(default_factory=set)

    @contextmanager
    def deliveries(self, loader: Loader) -> Iterator[Iterator[Delivery]]:
        self.in_use.add(loader)
        try:
            with closing(loader._deliveries(self.device)) as deliveries:
                yield deliveries
        finally:
            self.in_use.discard(loader)

    def call(self, hook: str, context: Context) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(context)

    def forward(self, context: Context, delivery: Delivery) -> dict[str, Term] | None:
        """Begin a batch, run the step function and count its values. None if this rank has no samples."""
        context.batch = delivery.batch
        self.call("on_batch_begin", context)
        if delivery.size == 0:
            return None
        terms = as_terms(context.model.step(context.model.module, context.batch), delivery.size)
        context._metrics.add(terms, delivery.size)
        return terms


def restart(loader: Loader) -> None:
    """Go to the first batch of the first epoch. `set_epoch` would keep the step of a state just loaded."""
    loader.load_state_dict({**loader.state_dict(), "epoch": 0, "step": 0})
