"""What callbacks are told."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...stages._internal import Indices
from .._metrics._means import Metrics
from .._metrics._values import Term
from .._model._model import Model

if TYPE_CHECKING:
    from .._trainer import Trainer


class Context:
    """Where one model stands in one mode. The trainer makes it, and hands it to callbacks.

    Attributes:
        model: The `Model`.
        mode: The loader's key: `"train"`, `"validation"`, `"test"` and so on.
        epoch: Training epochs finished, also while evaluating.
        step: Optimizer steps finished, also while evaluating.
        seconds: Time spent on this mode's batches, waiting for them included.
        batch: The current batch, from `on_batch_begin` to `on_batch_end`; otherwise None.
        optimizer: In `on_backward_end`, the optimizer that is about to step; otherwise None.
        trainer: The `Trainer`.
    """

    trainer: "Trainer"

    def __init__(self, model: Model, mode: str) -> None:
        self.model = model
        self.mode = mode
        self.epoch = 0
        self.step = 0
        self.seconds = 0.0
        self.batch: Any = None
        self.optimizer: torch.optim.Optimizer | None = None
        #: The losses of the current training batch on this rank, one for each update, as they are named.
        self._losses: list[tuple[str, Term]] = []
        #: That batch's number in its epoch, and its samples on this rank.
        self._place: tuple[int, Indices] = (0, np.empty(0, np.int64))
        self._metrics = Metrics()
        self._stopping = False

    @property
    def metrics(self) -> dict[str, Any]:
        """The values over this epoch or evaluation so far, over all ranks, and `samples`.

        Reading waits for the device, and for the other ranks to finish the batch. One rank may read alone.
        """
        return self._metrics.results()

    def stop(self) -> None:
        """End this call of `train` after the current optimizer step, or of `evaluate` after this batch.

        Called during validation, it lets the validation finish and then ends training. Called on one
        rank, it stops all.
        """
        self._stopping = True

    def __repr__(self) -> str:
        return f"<Context of {self.model.name!r}: {self.mode}, epoch {self.epoch}, step {self.step}>"
