"""A module, with what it takes to train it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau


class Model:
    """A module, its step function, and optionally its optimizer and scheduler.

    Args:
        module: Any `torch.nn.Module`.
        step: `step(module, batch)` returns named values. Each is one value per sample, one mean over the
            local batch, or a `Mean`. `loss` is minimised, and all are reported. A bare tensor is the loss.
        optimizer: Needed for training only.
        scheduler: A learning-rate scheduler of that optimizer.
        schedule_by: Whether the scheduler advances after each optimizer `"step"` or after each `"epoch"`.
        name: Tells the models of one trainer apart, in checkpoints and logs.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        step: Callable[[Any, Any], Any],
        *,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: LRScheduler | None = None,
        schedule_by: Literal["step", "epoch"] = "step",
        name: str = "model",
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module is a {type(module).__name__}. Pass an instance of torch.nn.Module.")
        if not callable(step):
            raise TypeError(f"step is a {type(step).__name__}. Pass a function step(module, batch).")
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"name={name!r} cannot label a model in logs. Pass printable text.")
        _check_schedule(optimizer, scheduler, schedule_by)
        self.module = module
        self.step = step
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.schedule_by = schedule_by
        self.name = name
        #: The run folder and step whose weights the module last held, so that they are not restored twice.
        self._holds: tuple[Path, int] | None = None

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {type(self.module).__name__}>"

    def _enter_train_mode(self) -> None:
        # A module in train mode may have parts that were put in eval mode on purpose.
        if not self.module.training:
            self.module.train()

    def _move_to(self, device: torch.device) -> None:
        before = [parameter.device for parameter in self.module.parameters()]
        self.module.to(device)
        moved = before != [parameter.device for parameter in self.module.parameters()]
        if moved and self.optimizer is not None and self.optimizer.state:
            # Loading puts each tensor of the state where this optimizer wants it, given its parameter.
            self.optimizer.load_state_dict(self.optimizer.state_dict())


def _check_schedule(
    optimizer: torch.optim.Optimizer | None, scheduler: LRScheduler | None, schedule_by: str
) -> None:
    if schedule_by not in ("step", "epoch"):
        raise ValueError(f"schedule_by={schedule_by!r} is unknown. Pass 'step' or 'epoch'.")
    if scheduler is not None and getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError(
            "The scheduler belongs to an optimizer that is not the model's, so it would have no effect. "
            "Pass optimizer=scheduler.optimizer."
        )
    if isinstance(scheduler, ReduceLROnPlateau) and schedule_by != "epoch":
        raise ValueError(
            "ReduceLROnPlateau follows the validation loss, which is known once per epoch. "
            "Pass schedule_by='epoch'."
        )
