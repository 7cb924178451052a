"""A module, with what it takes to train it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._checks import check_name
from .._layouts._layout import Layout
from .._layouts._optimizers import GivenOptimizers, join_optimizers, members, parameters_of
from .._layouts._parts import Parts, uncompiled
from .._layouts._placement import Placement
from .._layouts._schedulers import GivenSchedulers, check_schedule, join_schedulers, scheduler_kind
from .._metrics._means import Metrics, SharedMetrics
from .._metrics._tallies import Tallies, check_metric_objects
from .._team._team import Team
from ._export import export
from ._objective import PENALTY, Objective
from ._weights._initialization import Initializer
from ._weights._state import WeightState
from ._weights._weights import Weights

T = TypeVar("T")

Step = Callable[[Any, Any], Any]

#: How many batches' metrics are summed over the ranks at once when no callback can read them in between.
_BATCHES_PER_SUM = 16


class _Part(Generic[T]):
    """An attribute of `Model` that is kept in its `Parts`, where its layout and its weights see it too."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: "Model | None", owner: type) -> T:
        return cast(T, self if model is None else getattr(model._core.parts, self._name))

    def __set__(self, model: "Model", value: T) -> None:
        setattr(model._core.parts, self._name, value)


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
            Only `OneCycleLR`, `CyclicLR` and `ReduceLROnPlateau` need none.
        name: Tells the models of one trainer apart, in checkpoints and logs.
        initializers: An initializer for each pattern of weights' names. Of two that match, the later holds.
        objective: A scale for each of several values, whose scaled sum is then the `loss`.
        l2: λ of the penalty λ/2 · Σw², which is added to the `loss`.
        metrics: Objects that accumulate values other than means, such as those of torchmetrics, by name.
        distribution: Whether each rank holds all of each weight, or a shard of it through torch's FSDP2.
    """

    name = _Part[str]()
    #: Without `torch.compile`'s wrapper, so that compiling changes no weight's name.
    module = _Part[torch.nn.Module]()
    optimizer = _Part[Optimizer | None]()
    scheduler = _Part[LRScheduler | None]()
    schedule_by = _Part[Literal["step", "epoch"] | None]()
    distribution = _Part[Literal["replicated", "sharded"]]()

    def __init__(
        self,
        module: torch.nn.Module,
        step: Step,
        *,
        optimizer: GivenOptimizers = None,
        scheduler: GivenSchedulers = None,
        schedule_by: Literal["step", "epoch"] | None = None,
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
        joined = join_optimizers(optimizer, uncompiled(module))
        parts = Parts(name, module, joined, join_schedulers(scheduler, joined), schedule_by, distribution)
        check_schedule(parts.scheduler, parts.schedule_by)
        self._core = ModelCore(parts, Objective(objective, l2), metrics)
        self.step = step
        self.weights = Weights(self._core.weights, initializers)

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
        self._core.weights.finish_reconciling()
        export(self._core.layout, Path(path).expanduser(), example, is_ahead=self._core.is_ahead)


def model_core(model: Model) -> "ModelCore":
    return model._core


class ModelCore:
    """The inside of a `Model`."""

    def __init__(self, parts: Parts, objective: Objective, metrics: Mapping[str, Any] | None) -> None:
        self.parts = parts
        self.objective = objective
        self.metric_objects = dict(metrics or {})
        check_metric_objects(self.metric_objects, taken={"loss", PENALTY, *objective.scales})
        self._placement = Placement(parts)
        self.weights = WeightState(self._placement)
        #: The run folder and step whose weights the module last held, so that they are not restored twice.
        self.holds: tuple[Path, int] | None = None
        #: Whether a skipped call of `train` has given the module later weights than that call had.
        self.is_ahead = False

    @property
    def layout(self) -> Layout:
        return self._placement.layout

    def take_up(self, team: Team, device: torch.device, seed: int) -> None:
        """Make the model ready for a trainer. All ranks call this together."""
        self.weights.initialize(seed)
        self._placement.place(team, device)

    def new_metrics(self, team: Team, device: torch.device, *, watched: bool) -> Metrics:
        """For one pass. If it is `watched`, they may be read after any batch."""
        tallies = Tallies(self.metric_objects, team, device) if self.metric_objects else None
        if not team.several:
            return Metrics(self.objective.reported, tallies)
        return SharedMetrics(self.objective.reported, tallies, team, 1 if watched else _BATCHES_PER_SUM)
