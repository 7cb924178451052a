"""A model's state, as the two trees of a checkpoint that hold it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ...store._internal import Stored
from .._checks import type_and_shape
from .._layouts._parts import plain_setting
from .._model._model import ModelCore
from ._script import layer_differences, layers_of

#: Settings that torch's schedulers add to an optimizer's groups, and those that they then keep changing.
_SCHEDULED = {"initial_lr": ("lr",), "base_momentum": ("momentum", "betas")}


class ModelState(NamedTuple):
    #: Equal on all ranks: `parameters` and `optimizer`. Their tensors may be `Spread` or `Stored`.
    replicated: dict[str, Any]
    #: The first rank's counts: `buffers` (with modules' extra state), `scheduler`, `frozen`, `recipe`,
    #: `script`, `data` and `course`.
    leading: dict[str, Any]

    @property
    def module_state(self) -> dict[str, Any]:
        return {**self.replicated["parameters"], **self.leading["buffers"]}

    @property
    def script(self) -> dict[str, Any]:
        """Its `layers`, `settings` and `schedule`, where the checkpoint has them."""
        return dict(self.leading.get("script", {}))


def capture_model(
    core: ModelCore, course: dict[str, Any], data: dict[str, Any] | None, script: dict[str, Any]
) -> ModelState:
    core.weights.finish_reconciling()
    state, optimizer = core.layout.states_to_save()
    parameter_names = core.parts.first_names()
    replicated = {
        "parameters": {name: value for name, value in state.items() if name in parameter_names},
        "optimizer": optimizer,
    }
    leading = {
        "buffers": {name: value for name, value in state.items() if name not in parameter_names},
        "scheduler": None if core.parts.scheduler is None else core.parts.scheduler.state_dict(),
        "frozen": core.weights.freezing.state_dict(),
        "recipe": core.parts.recipe(),
        "script": script,
        "data": data,
        "course": course,
    }
    return ModelState(replicated, leading)


def state_so_far(core: ModelCore) -> dict[str, Any]:
    """What a checkpoint would hold of the model, without the lazy tensors, which have no values yet."""
    scheduler = None if core.parts.scheduler is None else core.parts.scheduler.state_dict()
    return core.layout.saveable_so_far() | {"scheduler": scheduler}


def restore_optimizer(core: ModelCore, saved: ModelState) -> None:
    if core.parts.optimizer is not None:
        core.layout.load_optimizer_state(saved.replicated["optimizer"])
    core.parts.note_optimizer_has_stepped()
    core.weights.freezing.load_state_dict(saved.leading["frozen"])


def overridden_settings(
    groups: list[dict[str, Any]], restored: list[dict[str, Any]], saved: ModelState
) -> Iterator[str]:
    """The optimizer's saved settings that differ from the script's, unless by a scheduler or a tournament."""
    own = saved.leading["course"].get("own_settings") or []
    for number, (here, there) in enumerate(zip(groups, restored, strict=True)):
        before_adopting = own[number] if number < len(own) else there
        shared = [name for name in here if name in there]
        scheduled = [name for origin, names in _SCHEDULED.items() if origin in shared for name in names]
        place = f" in optimizer group {number}" if len(groups) > 1 else ""
        for name in shared:
            asked, kept = here[name], there[name]
            if name not in scheduled and asked not in (kept, plain_setting(before_adopting.get(name, kept))):
                yield f"{name} of {kept!r}{place}, not {asked!r}"


def module_differences(core: ModelCore, saved: ModelState) -> Iterator[str]:
    here, there = core.layout.outline(), saved.module_state
    yield from (f"{name!r} is not in the checkpoint" for name in here if name not in there)
    yield from (f"{name!r} is only in the checkpoint" for name in there if name not in here)
    for name, parameter in saved.replicated["parameters"].items():
        if name in here and not is_lazy(here[name]) and _form(here[name]) != _form(parameter):
            yield f"{name!r} is {_form(here[name])} here but {_form(parameter)} in the checkpoint"
    if "layers" in saved.script:
        yield from layer_differences(layers_of(core.parts.module), saved.script["layers"])


def setting_differences(here: Mapping[str, Any], there: Mapping[str, Any]) -> Iterator[str]:
    for name, value in here.items():
        if value != there[name]:
            yield f"{name} is {value!r} here but {there[name]!r} in the checkpoint"


def _form(tensor: torch.Tensor | Stored) -> str:
    return type_and_shape(tensor.dtype, tensor.shape)
