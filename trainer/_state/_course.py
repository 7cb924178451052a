"""One model's place in its training, and the limits at which a call of `train` has done enough."""

import math
import time
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

import torch

from .._checks import optional_count, optional_seconds
from .._model._model import Model, model_core
from ._context import Context, record_of
from ._settings import Precision


class Phase(StrEnum):
    """What comes next in an epoch. A checkpoint may fall before any of them."""

    BEGIN = "begin"  # on_epoch_begin
    BATCHES = "batches"
    COUNT = "count"  # counting the epoch and logging its metrics
    END = "end"  # validation, the scheduler and on_epoch_end


class Validation(StrEnum):
    """How the last optimizer step stands with it."""

    DONE = "done"
    DUE = "due"  # one of the regular ones, which early stopping and schedulers count
    STALE = "stale"  # due only if training ends here


class Course:
    """A model's contexts, and how far it has come through the training data."""

    def __init__(self, model: Model, run: object) -> None:
        self.context = Context(model, "train")
        self.record = record_of(self.context)
        self.record.run = run
        self.phase = Phase.BEGIN
        self.validation = Validation.DONE
        #: Whether the evaluation under way is training's own, and not a call of `evaluate`.
        self.is_validating = False
        self.buffers = model_core(model).layout.new_buffers()
        #: The training loader's state after the last optimizer step. Models may share the loader.
        self.position: dict[str, Any] | None = None
        #: Whether `train` has seen this model, which then holds all its state and not just its weights.
        self.in_training = False
        #: The optimizer groups' settings before a tournament first replaced them.
        self.own_settings: list[dict[str, Any]] | None = None
        self._evaluation_contexts: dict[str, Context] = {}
        #: For float16, each optimizer's loss scale, and the saved states of those not yet in use.
        self._scalers: dict[str, torch.amp.GradScaler] = {}
        self._scaler_states: dict[str, dict[str, Any]] = {}

    @property
    def model(self) -> Model:
        return self.context.model

    @property
    def epoch_is_closing(self) -> bool:
        return self.phase in (Phase.COUNT, Phase.END)

    def evaluation_context(self, mode: str, model: Model) -> Context:
        context = self._evaluation_contexts.setdefault(mode, Context(model, mode))
        context.model, context.epoch, context.step = model, self.context.epoch, self.context.step
        record_of(context).run = self.record.run
        return context

    def scaler(self, optimizer: str | None, precision: Precision) -> torch.amp.GradScaler | None:
        name = optimizer or ""
        if name not in self._scalers and (scaler := precision.new_scaler()) is not None:
            if name in self._scaler_states:
                scaler.load_state_dict(self._scaler_states.pop(name))
            self._scalers[name] = scaler
        return self._scalers.get(name)

    def is_behind(self, line: Mapping[str, Any]) -> bool:
        """Whether a line of metrics.jsonl tells of work that, from here, is still to be done."""
        if line["step"] != self.context.step:
            return bool(line["step"] > self.context.step)
        if line["mode"] == "train":
            return self.phase == Phase.COUNT
        if line["mode"] != "validation" or self.validation == Validation.DONE:
            return False
        return self.validation == Validation.DUE or self.epoch_is_closing

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.context.epoch,
            "step": self.context.step,
            "seconds": self.context.seconds,
            "phase": self.phase.value,
            "validation": self.validation.value,
            "position": self.position,
            "own_settings": self.own_settings,
            "metrics": self.record.metrics.state_dict(),
            "scalers": self._scaler_states | {name: x.state_dict() for name, x in self._scalers.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.context.epoch = state["epoch"]
        self.context.step = state["step"]
        self.context.seconds = state["seconds"]
        self.phase = Phase(state["phase"])
        self.validation = Validation(state.get("validation", "due" if self.epoch_is_closing else "done"))
        self.position = state["position"]
        self.own_settings = state.get("own_settings")
        self.record.metrics.load_state_dict(state["metrics"])
        self._scalers, self._scaler_states = {}, dict(state["scalers"])


class Limits:
    """Totals of epochs and optimizer steps, and seconds from now. The first one reached ends training."""

    def __init__(self, epochs: int | None, batches: int | None, seconds: float | None) -> None:
        given = {"epochs": epochs, "batches": batches, "seconds": seconds}
        #: As the script wrote them.
        self.arguments = [f"{name}={value}" for name, value in given.items() if value is not None]
        timed = seconds is not None
        #: What all ranks must have been given. Each may have its own seconds.
        self.common = {"epochs": epochs, "batches": batches, "whether seconds are limited": timed}
        epochs, batches = optional_count("epochs", epochs, 0), optional_count("batches", batches, 0)
        seconds = optional_seconds(seconds)
        #: For JSON.
        self.numbers = {"epochs": epochs, "batches": batches, "seconds": seconds}
        self._epochs = math.inf if epochs is None else epochs
        self._steps = math.inf if batches is None else batches
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds

    def reached(self, context: Context) -> bool:
        return self.counted_out(context) or time.monotonic() >= self._deadline

    def counted_out(self, context: Context) -> bool:
        return context.step >= self._steps or context.epoch >= self._epochs

    def passed(self, course: Course) -> bool:
        """Whether another call has already trained beyond these totals."""
        epochs_begun = course.context.epoch + (course.phase in (Phase.BATCHES, Phase.COUNT))
        return course.context.step > self._steps or epochs_begun > self._epochs
