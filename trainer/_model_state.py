"""A model's state, as the two trees of a checkpoint that hold it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ._model import Model


class ModelState(NamedTuple):
    #: Equal on all ranks: `parameters` and `optimizer`.
    replicated: dict[str, Any]
    #: The first rank's counts: `buffers` (with modules' extra state), `scheduler`, `recipe` and `course`.
    leading: dict[str, Any]

    @property
    def module_state(self) -> dict[str, Any]:
        return {**self.replicated["parameters"], **self.leading["buffers"]}


def capture_model(model: Model, course: dict[str, Any]) -> ModelState:
    state = model.module.state_dict()
    parameter_names = {name for name, _ in model.module.named_parameters(remove_duplicate=False)}
    replicated = {
        "parameters": {name: value for name, value in state.items() if name in parameter_names},
        "optimizer": None if model.optimizer is None else model.optimizer.state_dict(),
    }
    leading = {
        "buffers": {name: value for name, value in state.items() if name not in parameter_names},
        "scheduler": None if model.scheduler is None else model.scheduler.state_dict(),
        "recipe": _recipe(model),
        "course": course,
    }
    return ModelState(replicated, leading)


def restore_weights(model: Model, saved: ModelState) -> None:
    # Starting from the module's own dict keeps the version numbers that torch attaches to it.
    state = model.module.state_dict()
    state.update(saved.module_state)
    model.module.load_state_dict(state)


def restore_optimizer(model: Model, saved: ModelState) -> None:
    if model.optimizer is not None:
        model.optimizer.load_state_dict(saved.replicated["optimizer"])
        # Otherwise a scheduler whose first step comes right after a resume warns that it is out of order.
        vars(model.optimizer)["_opt_called"] = True
    if model.scheduler is not None:
        model.scheduler.load_state_dict(saved.leading["scheduler"])


def weight_differences(model: Model, saved: ModelState) -> Iterator[str]:
    here, there = model.module.state_dict(), saved.module_state
    yield from (f"{name!r} is not in the checkpoint" for name in here if name not in there)
    yield from (f"{name!r} is only in the checkpoint" for name in there if name not in here)
    for name, parameter in saved.replicated["parameters"].items():
        if name in here and not is_lazy(here[name]) and _layout(here[name]) != _layout(parameter):
            yield f"{name!r} is {_layout(here[name])} here but {_layout(parameter)} in the checkpoint"


def recipe_differences(model: Model, saved: ModelState) -> Iterator[str]:
    return setting_differences(_recipe(model), saved.leading["recipe"])


def setting_differences(here: Mapping[str, Any], there: Mapping[str, Any]) -> Iterator[str]:
    for name, value in here.items():
        if value != there[name]:
            yield f"{name} is {value!r} here but {there[name]!r} in the checkpoint"


def _recipe(model: Model) -> dict[str, Any]:
    groups = [] if model.optimizer is None else model.optimizer.param_groups
    return {
        "optimizer": None if model.optimizer is None else type(model.optimizer).__name__,
        "parameters per optimizer group": [len(group["params"]) for group in groups],
        "scheduler": None if model.scheduler is None else type(model.scheduler).__name__,
        "schedule_by": None if model.scheduler is None else model.schedule_by,
    }


def _layout(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {tuple(tensor.shape)}"
