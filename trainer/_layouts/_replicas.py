"""Making the ranks' copies of a model equal."""

import zlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from .._team._team import Team
from ._optimizers import load_in_place, parameters_of

if TYPE_CHECKING:
    from .._model._model import Model

Tensors = dict[str, torch.Tensor]


def describe_model(
    model: "Model", *, training: bool, shape: Callable[[torch.Tensor], torch.Size] = torch.Tensor.size
) -> dict[str, Any]:
    """What the ranks' copies must have in common before values can be copied between them."""
    parameters = _parameters(model, training=training)
    if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
        raise ValueError(
            f"{lazy[0]!r} has no shape yet, so each rank would draw its own values for it. Call the module "
            "once first, on loader.peek() for example."
        )
    facts: dict[str, Any] = {"the model's name": model.name}
    for name, parameter in parameters.items():
        frozen = ", frozen" if training and not parameter.requires_grad else ""
        facts[f"parameter {name!r}"] = f"{parameter.dtype} of shape {tuple(shape(parameter))}{frozen}"
    facts["the parameters' order"] = f"{zlib.crc32(repr(list(parameters)).encode()):08x}"
    if training and model.optimizer is not None:
        facts["the optimizer"] = type(model.optimizer).__name__
        facts["the scheduler"] = model.scheduler and (type(model.scheduler).__name__, model.schedule_by)
        for number, group in enumerate(model.optimizer.param_groups):
            facts[f"the size of optimizer group {number}"] = len(group["params"])
            for key, value in group.items():
                if _is_numbers(value):
                    facts[f"{key} of optimizer group {number}"] = repr(value)
    return facts


def _is_numbers(setting: object) -> bool:
    """One number, or several, such as Adam's `betas`."""
    return all(isinstance(x, int | float) for x in (setting if isinstance(setting, tuple) else [setting]))


def copy_parameters(team: Team, model: "Model", *, training: bool) -> None:
    for parameter in _parameters(model, training=training).values():
        team.copy_from_leader(parameter, "copying rank 0's parameters")


def copy_optimizer_state(team: Team, optimizer: torch.optim.Optimizer) -> None:
    doing = "copying rank 0's optimizer"
    if not team.vote([bool(optimizer.state)], doing)[0]:
        return
    state = team.from_leader(optimizer.state_dict(), doing)
    if not team.leads:
        load_in_place(optimizer, state)


class Buffers:
    """A module's buffers, which each rank updates by itself while training and rank 0 provides otherwise.

    A rank's own values are set aside and later taken back, so that evaluating, stopping and resuming do not
    change the course of training. A buffer that was changed meanwhile keeps its new value.

    `elsewhere`, which all ranks call together, gives the buffers that other ranks provide instead.
    """

    def __init__(self, module: torch.nn.Module, elsewhere: Callable[[], Tensors] = dict) -> None:
        self._module = module
        self._elsewhere = elsewhere
        #: Whether the module holds this rank's own values.
        self.are_own = False
        self._own: Tensors = {}
        self._leaders: Tensors = {}

    def take_leaders(self, team: Team) -> None:
        if not team.several:
            return
        held = self._held()
        others = {name: value.clone() for name, value in self._elsewhere().items()}
        leaders = team.from_leader(held, "copying rank 0's buffers") | others
        if team.leads:
            self._put(others)
        else:
            if self.are_own:
                self._own = {name: value.to("cpu", copy=True) for name, value in held.items()}
            else:
                self._own = self._own_if_unchanged(leaders)
            self._leaders = leaders
            self._put(leaders)
        self.are_own = False

    def take_own(self) -> None:
        if self._own:
            self._put(self._own_if_unchanged(self._held()))
        self._own, self._leaders, self.are_own = {}, {}, True

    def state_dict(self) -> Tensors:
        """This rank's own values of the buffers that checkpoints keep."""
        held, kept = self._held(), self._module.state_dict()
        return {name: value for name, value in (held | self._own_if_unchanged(held)).items() if name in kept}

    def load_state_dict(self, own: Tensors, leaders: Mapping[str, Any]) -> None:
        self._own, self._leaders = own, {name: leaders[name] for name in own}

    def _held(self) -> Tensors:
        return {name: buffer.detach() for name, buffer in self._module.named_buffers()}

    def _own_if_unchanged(self, now: Tensors) -> Tensors:
        return {
            name: own
            for name, own in self._own.items()
            if name in now and name in self._leaders and _equal(now[name], self._leaders[name])
        }

    def _put(self, values: Tensors) -> None:
        for name, held in self._held().items():
            if name not in values or _equal(held, values[name]):
                continue
            if held.shape == values[name].shape:
                held.copy_(values[name])
            else:
                path, _, attribute = name.rpartition(".")
                setattr(self._module.get_submodule(path), attribute, values[name].to(held.device, copy=True))


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.layout == other.layout == torch.strided and torch.equal(one.cpu(), other.cpu())


def _parameters(model: "Model", *, training: bool) -> Tensors:
    """The module's parameters; for training, also those that only the optimizer has."""
    named: Tensors = dict(model.module.named_parameters())
    if training and model.optimizer is not None:
        known = set(map(id, named.values()))
        optimized = parameters_of(model.optimizer)
        named |= {f"optimizer's {n}": each for n, each in enumerate(optimized) if id(each) not in known}
    return named
