"""Moving weights from one optimizer to another."""

from collections.abc import Callable, Sequence

import torch
from torch.optim import Optimizer

from ..._checks import some
from ..._layouts._optimizers import Optimizers, members, parameters_of
from ..._layouts._placement import Placement
from ..._team._signals import Signals

#: An optimizer, or a function that makes one from a list of parameters.
Assigned = Optimizer | Callable[[list[torch.nn.Parameter]], Optimizer] | None


def reassign(placement: Placement, names: Sequence[str], given: Assigned, *, label: str) -> None:
    """A new optimizer is named `label`. What the old ones knew of these weights is dropped."""
    if Signals.in_use and placement.is_placed:
        raise RuntimeError(
            f"The optimizer of {label!r} cannot change while a trainer runs, since the run could not resume. "
            "Assign it between calls of train, or give it one from the start and use freeze and unfreeze."
        )
    parts = placement.parts
    parameters = {name: parts.module.get_parameter(name) for name in names}
    target = given(list(parameters.values())) if callable(given) else given
    named, moving = dict(members(parts.optimizer)), set(map(id, parameters.values()))
    if target is not None:
        _check(target, named, moving)
        _add(target, parameters)
    for member in named.values():
        if member is not target:
            _remove(member, moving)
    if target is None or target in named.values():
        return
    # One with nothing left is kept only for the sake of a scheduler.
    named = {name: each for name, each in named.items() if parameters_of(each) or parts.scheduler is not None}
    while label in named:
        label += "+"
    several = named or isinstance(parts.optimizer, Optimizers)
    parts.optimizer = Optimizers(named | {label: target}) if several else target


def _check(target: Optimizer, named: dict[str, Optimizer], moving: set[int]) -> None:
    if not isinstance(target, Optimizer) or isinstance(target, Optimizers):
        raise TypeError(
            f"{target!r} is not one optimizer. Assign an optimizer, a function that makes one from a list "
            "of parameters, or None."
        )
    extra = set(map(id, parameters_of(target))) - moving
    shared = [
        x for x, each in named.items() if each is not target and extra & set(map(id, parameters_of(each)))
    ]
    if shared:
        raise ValueError(
            f"The new optimizer also has parameters of {some(shared)}, which would be updated twice in a "
            "step. Make it from only these weights: assign lambda parameters: SGD(parameters, ...)."
        )


def _add(target: Optimizer, parameters: dict[str, torch.nn.Parameter]) -> None:
    """Into the first group, since a scheduler would not know a new one."""
    held, group = set(map(id, parameters_of(target))), target.param_groups[0]
    for name, parameter in parameters.items():
        if id(parameter) not in held:
            group["params"].append(parameter)
            group.get("param_names", []).append(name)


def _remove(member: Optimizer, moving: set[int]) -> None:
    """An emptied group stays, since schedulers and scripts know groups by their places."""
    for parameter in [each for each in member.state if id(each) in moving]:
        del member.state[parameter]
    for group in member.param_groups:
        staying = [id(parameter) not in moving for parameter in group["params"]]
        for key in {"params", "param_names"} & group.keys():
            group[key][:] = [each for each, stays in zip(group[key], staying, strict=True) if stays]
