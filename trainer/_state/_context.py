"""What callbacks are told."""

import os
from typing import Any, Protocol

import numpy as np
import torch

from ...stages._internal import Indices
from .._metrics._means import Metrics
from .._metrics._values import Term
from .._model._model import Model, Step


class TrainerCalls(Protocol):
    """`Trainer`, for type checkers. It is built on contexts, so they cannot name it."""

    name: str

    @property
    def seeds(self) -> dict[str, int]: ...

    def train(
        self,
        model: Model,
        *,
        epochs: int | None = ...,
        batches: int | None = ...,
        seconds: float | None = ...,
    ) -> None: ...

    def evaluate(self, model: Model, mode: str = ..., *, batches: int | None = ...) -> dict[str, Any]: ...

    def predict(
        self,
        model: Model,
        path: str | os.PathLike[str],
        *,
        step: Step | None = ...,
        mode: str = ...,
        stitch: bool = ...,
    ) -> None: ...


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

    trainer: TrainerCalls

    def __init__(self, model: Model, mode: str) -> None:
        self.model = model
        self.mode = mode
        self.epoch = 0
        self.step = 0
        self.seconds = 0.0
        self.batch: Any = None
        self.optimizer: torch.optim.Optimizer | None = None
        self._record = Record()

    @property
    def metrics(self) -> dict[str, Any]:
        """The values over this epoch or evaluation so far, over all ranks, and `samples`.

        Reading waits for the device, and for the other ranks to finish the batch. One rank may read alone.
        """
        return self._record.metrics.results()

    def stop(self) -> None:
        """End this call of `train` after the current optimizer step, or of `evaluate` after this batch.

        Called during validation, it lets the validation finish and then ends training. Called on one
        rank, it stops all.
        """
        self._record.stopping = True

    def __repr__(self) -> str:
        return f"<Context of {self.model.name!r}: {self.mode}, epoch {self.epoch}, step {self.step}>"


def record_of(context: Context) -> "Record":
    return context._record


class Record:
    """The inside of a `Context`."""

    def __init__(self) -> None:
        self.metrics = Metrics()
        #: Whether `stop` has been called.
        self.stopping = False
        #: The losses of the current training batch on this rank, one for each update, as they are named.
        self.losses: list[tuple[str, Term]] = []
        #: That batch's number in its epoch, and its samples on this rank.
        self.place: tuple[int, Indices] = (0, np.empty(0, np.int64))
        #: The `RunState` that keeps this context, for the built-in callbacks.
        self.run: object = None
