"""A model's state, as the two trees of a checkpoint that hold it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ...store._internal import Stored
from .._checks import type_and_shape
from .._model._model import ModelCore
from ._script import layer_differences, layers_of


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
        """What `Script` has noted, if the checkpoint has that."""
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


def module_differences(core: ModelCore, saved: ModelState) -> Iterator[str]:
    here, there = core.layout.outline(), saved.module_state
    yield from (f"{name!r} is not in the checkpoint" for name in here if name not in there)
    yield from (f"{name!r} is only in the checkpoint" for name in there if name not in here)
    for name, parameter in saved.replicated["parameters"].items():
        if name in here and not is_lazy(here[name]) and _form(here[name]) != _form(parameter):
            yield f"{name!r} is {_form(here[name])} here but {_form(parameter)} in the checkpoint"
    if (layers := layers_of(core.parts.module)) not in (versions := saved.script.get("layers", [layers])):
        yield from layer_differences(layers, versions[-1])


def setting_differences(here: Mapping[str, Any], there: Mapping[str, Any]) -> Iterator[str]:
    for name, value in here.items():
        if value != there[name]:
            yield f"{name} is {value!r} here but {there[name]!r} in the checkpoint"


def _form(tensor: torch.Tensor | Stored) -> str:
    return type_and_shape(tensor.dtype, tensor.shape)
