"""A model's state, as the two trees of a checkpoint that hold it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from .._layouts._optimizers import kind_of, members
from .._layouts._schedulers import scheduler_kind
from .._model._model import Model
from .._model._weights._tensors import type_and_shape

#: Settings that torch's schedulers add to an optimizer's groups, and those that they then keep changing.
_SCHEDULED = {"initial_lr": ("lr",), "base_momentum": ("momentum", "betas")}


class ModelState(NamedTuple):
    #: Equal on all ranks: `parameters` and `optimizer`.
    replicated: dict[str, Any]
    #: The first rank's counts: `buffers` (with modules' extra state), `scheduler`, `frozen`, `recipe`,
    #: `data` and `course`.
    leading: dict[str, Any]

    @property
    def module_state(self) -> dict[str, Any]:
        return {**self.replicated["parameters"], **self.leading["buffers"]}


def capture_model(model: Model, course: dict[str, Any], data: dict[str, Any] | None) -> ModelState:
    model.weights._finish_reconciling()
    state = model._layout.module_state()
    parameter_names = {name for name, _ in model.module.named_parameters(remove_duplicate=False)}
    replicated = {
        "parameters": {name: value for name, value in state.items() if name in parameter_names},
        "optimizer": model._layout.optimizer_state(),
    }
    leading = {
        "buffers": {name: value for name, value in state.items() if name not in parameter_names},
        "scheduler": None if model.scheduler is None else model.scheduler.state_dict(),
        "frozen": model.weights._freezing.state_dict(),
        "recipe": recipe_of(model),
        "data": data,
        "course": course,
    }
    return ModelState(replicated, leading)


def state_so_far(model: Model) -> dict[str, Any]:
    """What a checkpoint would hold of the model, without the lazy tensors, which have no values yet."""
    scheduler = None if model.scheduler is None else model.scheduler.state_dict()
    return model._layout.saveable_so_far() | {"scheduler": scheduler}


def restore_weights(model: Model, saved: ModelState) -> None:
    model._layout.load_module_state(saved.module_state)


def restore_optimizer(model: Model, saved: ModelState) -> None:
    if model.optimizer is not None:
        model._layout.load_optimizer_state(saved.replicated["optimizer"])
    note_optimizer_has_stepped(model)
    model.weights._freezing.load_state_dict(saved.leading["frozen"])
    if model.scheduler is not None:
        model.scheduler.load_state_dict(saved.leading["scheduler"])


def note_optimizer_has_stepped(model: Model) -> None:
    """Otherwise a scheduler whose first step comes right after a resume warns that it is out of order."""
    if model.optimizer is not None:
        for optimizer in (model.optimizer, *members(model.optimizer).values()):
            vars(optimizer)["_opt_called"] = True


def optimizer_settings(model: Model) -> list[dict[str, Any]]:
    groups = [] if model.optimizer is None else model.optimizer.param_groups
    return [{name: _plain(value) for name, value in group.items() if name != "params"} for group in groups]


def overridden_settings(model: Model, saved: ModelState) -> Iterator[str]:
    """The optimizer's saved settings that differ from the script's, unless by a scheduler or a tournament."""
    groups, own = optimizer_settings(model), saved.leading["course"].get("own_settings") or []
    for number, here in enumerate(groups):
        there = saved.replicated["optimizer"]["param_groups"][number]
        before_adopting = own[number] if number < len(own) else there
        shared = [name for name in here if name in there]
        scheduled = [name for origin, names in _SCHEDULED.items() if origin in shared for name in names]
        place = f" in optimizer group {number}" if len(groups) > 1 else ""
        for name in shared:
            asked, kept = here[name], _plain(there[name])
            if name not in scheduled and asked not in (kept, _plain(before_adopting.get(name, kept))):
                yield f"{name} of {kept!r}{place}, not {asked!r}"


def _plain(setting: Any) -> Any:
    if isinstance(setting, list | tuple):
        return tuple(map(_plain, setting))
    return setting.tolist() if hasattr(setting, "tolist") else setting


def weight_differences(model: Model, saved: ModelState) -> Iterator[str]:
    here, there = model._layout.outline(), saved.module_state
    yield from (f"{name!r} is not in the checkpoint" for name in here if name not in there)
    yield from (f"{name!r} is only in the checkpoint" for name in there if name not in here)
    for name, parameter in saved.replicated["parameters"].items():
        if name in here and not is_lazy(here[name]) and _layout(here[name]) != _layout(parameter):
            yield f"{name!r} is {_layout(here[name])} here but {_layout(parameter)} in the checkpoint"


def recipe_differences(model: Model, saved: ModelState) -> Iterator[str]:
    return setting_differences(recipe_of(model), saved.leading["recipe"])


def setting_differences(here: Mapping[str, Any], there: Mapping[str, Any]) -> Iterator[str]:
    for name, value in here.items():
        if value != there[name]:
            yield f"{name} is {value!r} here but {there[name]!r} in the checkpoint"


def recipe_of(model: Model) -> dict[str, Any]:
    groups = [] if model.optimizer is None else model.optimizer.param_groups
    return {
        "optimizer": None if model.optimizer is None else kind_of(model.optimizer),
        "parameters per optimizer group": [len(group["params"]) for group in groups],
        "scheduler": None if model.scheduler is None else scheduler_kind(model.scheduler),
        "schedule_by": None if model.scheduler is None else model.schedule_by,
    }


def _layout(tensor: torch.Tensor) -> str:
    return type_and_shape(tensor.dtype, tensor.shape)
