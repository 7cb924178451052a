"""A module, with what it takes to train it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from .._checks import check_name
from .._layouts import Layout, choose_layout, layout_as_found
from .._layouts._optimizers import GivenOptimizers, join_optimizers, members, parameters_of
from .._layouts._schedulers import GivenSchedulers, join_schedulers, scheduler_kind
from .._team._team import Team
from ._export import export
from ._objective import Objective
from ._weights import Initializer, Weights


class Model:
    """A module, its step function, and optionally its optimizer and scheduler.

    Args:
        module: Any `torch.nn.Module`.
        step: `step(module, batch)` returns named values. Each is one value per sample, one mean over the
            local batch, or a `Mean`. `loss` is minimised, and all are reported. A bare tensor is the loss.
        optimizer: Needed for training only. Several, in a dict by name or in a list, act as one; each has
            parameters of its own, and an algorithm can update them one by one.
        scheduler: A learning-rate scheduler of that optimizer, or a dict or list of schedulers.
        schedule_by: Whether the scheduler advances after each optimizer `"step"` or after each `"epoch"`.
        name: Tells the models of one trainer apart, in checkpoints and logs.
        initializers: An initializer for each pattern of weights' names. Of two that match, the later holds.
        objective: A scale for each of several values, whose scaled sum is then the `loss`.
        l2: λ of the penalty λ/2 · Σw², which is added to the `loss`.
        metrics: Objects that accumulate values other than means, such as those of torchmetrics, by name.
        distribution: Whether each rank holds all of each weight, or a shard of it through torch's FSDP2.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        step: Callable[[Any, Any], Any],
        *,
        optimizer: GivenOptimizers = None,
        scheduler: GivenSchedulers = None,
        schedule_by: Literal["step", "epoch"] = "step",
        name: str = "model",
        initializers: Mapping[str, Initializer] | None = None,
        objective: Mapping[str, float] | None = None,
        l2: float = 0.0,
        metrics: Mapping[str, Any] | None = None,
        distribution: Literal["replicated", "sharded"] = "replicated",
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module is a {type(module).__name__}. Pass an instance of torch.nn.Module.")
        if not callable(step):
            raise TypeError(f"step is a {type(step).__name__}. Pass a function step(module, batch).")
        if getattr(step, "__module__", None) in ("torch.nn.modules.loss", "torch.nn.functional"):
            raise TypeError(
                "step is one of torch's loss functions, but it would be given the module and the batch. Pass "
                "a function step(module, batch) that calls the module, and returns the loss of its output."
            )
        check_name(name, "model")
        if distribution not in ("replicated", "sharded"):
            raise ValueError(f"distribution={distribution!r} is unknown. Pass 'replicated' or 'sharded'.")
        #: Without `torch.compile`'s wrapper, so that compiling changes no weight's name.
        self.module: torch.nn.Module = getattr(module, "_orig_mod", module)
        self._compiled = None if self.module is module else module
        self.step = step
        self.optimizer = join_optimizers(optimizer, self.module)
        self.scheduler = join_schedulers(scheduler, self.optimizer, schedule_by)
        self.schedule_by = schedule_by
        self.name = name
        self.distribution = distribution
        self._metrics = dict(metrics or {})
        self._objective = Objective(self, objective, l2)
        self._placed: Layout | None = None
        self.weights = Weights(self, initializers)
        #: The run folder and step whose weights the module last held, so that they are not restored twice.
        self._holds: tuple[Path, int] | None = None

    def __repr__(self) -> str:
        return f"<Model {self.name!r}: {type(self.module).__name__}>"

    def __str__(self) -> str:
        lines = [f"Model {self.name!r}", f"  module: {type(self.module).__name__}"]
        for name, optimizer in members(self.optimizer).items():
            rates = [
                f"{float(group['lr']):g}" for group in optimizer.param_groups if group.get("lr") is not None
            ]
            rate = f", lr {' and '.join(rates)}" if rates else ""
            held = len(parameters_of(optimizer))
            lines.append(f"  optimizer {name!r}: {type(optimizer).__name__} of {held:,} weights{rate}")
        if self.scheduler is not None:
            lines.append(f"  scheduler: {scheduler_kind(self.scheduler)}, by {self.schedule_by}")
        lines.append(f"  weights: {len(self.weights):,}")
        return "\n".join([*lines, *(f"    {line}" for line in str(self.weights).splitlines())])

    def export(self, path: str | os.PathLike[str], example: Any = None) -> None:
        """Write the module for use without Headrace, in the format that the suffix names.

        `.safetensors` and `.pt` hold the state dict. `.onnx` needs an `example` of what `forward` takes: a
        tensor, a tuple, a dict or a loader's batch. On several ranks, all call this.
        """
        export(self, Path(path).expanduser(), example)

    @property
    def _callable(self) -> torch.nn.Module:
        return self.module if self._compiled is None else self._compiled

    @property
    def _layout(self) -> Layout:
        """Until a trainer has taken up the model, the weights lie as its module was found."""
        return self._placed or layout_as_found(self)

    def _take_up(self, team: Team, device: torch.device, seed: int) -> None:
        """Make the model ready for a trainer. All ranks call this together."""
        self.weights._initialize(seed)
        if self._placed is None or self._placed.team is not team:
            self._placed = choose_layout(self, team)
        self._placed.place(device)

    def _optimizer_named(self, name: str | None) -> torch.optim.Optimizer:
        """One of the optimizers that were given as a dict; for None, all as one."""
        named = members(self.optimizer)
        if name is None and self.optimizer is not None:
            return self.optimizer
        if not isinstance(name, str) or name not in named:
            raise ValueError(
                f"{self.name!r} has no optimizer named {name!r}, only {list(named)}. Use one of those names, "
                "or give Model its optimizers by name: optimizer={'name': optimizer, ...}."
            )
        return named[name]

    def _enter_train_mode(self) -> None:
        # A module in train mode may have parts that were put in eval mode on purpose.
        if not self.module.training:
            self.module.train()
