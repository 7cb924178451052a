"""Several optimizers, each with parameters of its own, that act as one."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer

GivenOptimizers = Optimizer | Mapping[str, Optimizer] | Sequence[Optimizer] | None

#: The name of an optimizer that was given alone.
DEFAULT = "default"


class Optimizers(Optimizer):
    """Its groups are those of its members in order, and its state dict is that of one such optimizer."""

    def __init__(self, named: dict[str, Optimizer]) -> None:
        self._named = named
        # Sets up torch's hooks, as `__init__` would, without making groups and a state of its own.
        self.__setstate__({"defaults": {}})

    def __getstate__(self) -> dict[str, Any]:
        return {"_named": self._named, "defaults": {}}

    def __getitem__(self, name: str) -> Optimizer:
        return self._named[name]

    def __repr__(self) -> str:
        return f"<Optimizers {kind_of(self)}>"

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self._named.values() for group in member.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        for member, own in self._dealt(groups):
            member.param_groups = own

    @property
    def state(self) -> ChainMap[torch.Tensor, Any]:  # type: ignore[override]
        return _States(list(self._named.values()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise TypeError(
            f"The model has the optimizers {list(self._named)}, so it is unclear which is to get the group. "
            "Call model.optimizer[name].add_param_group."
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self._named.values():
            member.zero_grad(set_to_none)

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise TypeError("Several optimizers cannot share a closure. Call model.optimizer[name].step.")
        for member in self._named.values():
            member.step()

    def state_dict(self) -> dict[str, Any]:
        whole: dict[str, Any] = {"state": {}, "param_groups": []}
        first = 0
        for name, member in self._named.items():
            own = _renumbered(member.state_dict(), first)
            whole["state"] |= {key: own["state"].pop(key) for key in _numbers(own) if key in own["state"]}
            whole["param_groups"] += own.pop("param_groups")
            if own["state"] or len(own) > 1:  # what an optimizer keeps that is of no one parameter
                whole.setdefault("others", {})[name] = own
            first += len(parameters_of(member))
        return whole

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        first = 0
        for name, (member, groups) in zip(self._named, self._dealt(state_dict["param_groups"]), strict=True):
            own = state_dict.get("others", {}).get(name, {}) | {"param_groups": groups}
            kept = {key: state_dict["state"][key] for key in _numbers(own) if key in state_dict["state"]}
            member.load_state_dict(_renumbered(own | {"state": own.get("state", {}) | kept}, -first))
            first += len(parameters_of(member))

    def _dealt(self, groups: Sequence[dict[str, Any]]) -> list[tuple[Optimizer, list[dict[str, Any]]]]:
        if len(groups) != len(self.param_groups):
            raise ValueError(
                f"{len(groups)} parameter groups do not fit the optimizers {list(self._named)}, which have "
                f"{len(self.param_groups)}. Make the optimizers as they were when the state was saved."
            )
        left = iter(groups)
        return [(member, list(islice(left, len(member.param_groups)))) for member in self._named.values()]


class _States(ChainMap[torch.Tensor, Any]):
    """The members' states, in which each parameter is looked up with the member that has it."""

    def __init__(self, members: list[Optimizer]) -> None:
        super().__init__(*(member.state for member in members))
        self._members = members

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        return self._state_with(parameter)[parameter]

    def __setitem__(self, parameter: torch.Tensor, value: Any) -> None:
        self._state_with(parameter)[parameter] = value

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._state_with(parameter)[parameter]

    def pop(self, parameter: torch.Tensor, *default: Any) -> Any:
        return (self._state_with(parameter) if parameter in self else {}).pop(parameter, *default)

    def clear(self) -> None:
        for state in self.maps:
            state.clear()

    def _state_with(self, parameter: torch.Tensor) -> dict[torch.Tensor, Any]:
        for member in self._members:
            if parameter in member.state:
                return member.state
        for member in self._members:
            if holds(member, parameter):
                return member.state
        raise KeyError(parameter)


def join_optimizers(given: GivenOptimizers, module: torch.nn.Module) -> Optimizer | None:
    """What `Model` was given, as one optimizer."""
    if given is None or not isinstance(given, Mapping | list | tuple):
        if given is not None:
            _check_optimizer("optimizer", given)
        return given  # type: ignore[return-value]
    named = dict(given) if isinstance(given, Mapping) else {str(n): each for n, each in enumerate(given)}
    if not named:
        raise ValueError(f"optimizer={given!r} holds no optimizer. Pass at least one, or None.")
    for name, member in named.items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"{name!r} cannot label an optimizer in logs. Name it with printable text.")
        _check_optimizer(f"optimizer {name!r}", member)
    _check_disjoint(named, module)
    return Optimizers(named)


def members(optimizer: Optimizer | None) -> dict[str, Optimizer]:
    if isinstance(optimizer, Optimizers):
        return optimizer._named
    return {} if optimizer is None else {DEFAULT: optimizer}


def kind_of(optimizer: Optimizer) -> str:
    if isinstance(optimizer, Optimizers):
        return ", ".join(f"{name}: {type(member).__name__}" for name, member in optimizer._named.items())
    return type(optimizer).__name__


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def holds(optimizer: Optimizer, parameter: torch.Tensor) -> bool:
    return any(each is parameter for each in parameters_of(optimizer))


def load_in_place(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """torch's `load_state_dict` replaces the groups, though the script may hold on to them."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(state)
    for group, loaded in zip(groups, optimizer.param_groups, strict=True):
        group.update(loaded)
    optimizer.param_groups = groups


def _check_optimizer(label: str, optimizer: object) -> None:
    if isinstance(optimizer, type) or not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"{label} is {optimizer!r}, which holds no parameters. Pass an instance, such as "
            "torch.optim.AdamW(module.parameters())."
        )


def _check_disjoint(named: Mapping[str, Optimizer], module: torch.nn.Module) -> None:
    labels = {id(parameter): repr(name) for name, parameter in module.named_parameters()}
    owners: dict[int, str] = {}
    for name, member in named.items():
        for key in map(id, parameters_of(member)):
            if owners.setdefault(key, name) != name:
                raise ValueError(
                    f"{labels.get(key, 'A parameter')} is in the optimizers {owners[key]!r} and {name!r}, so "
                    "it would be updated twice in a step. Give each parameter to one of them."
                )


def _numbers(state_dict: Mapping[str, Any]) -> Iterator[int]:
    return (number for group in state_dict["param_groups"] for number in group["params"])


def _renumbered(state_dict: dict[str, Any], shift: int) -> dict[str, Any]:
    state = {key + shift if isinstance(key, int) else key: x for key, x in state_dict["state"].items()}
    groups = [x | {"params": [n + shift for n in x["params"]]} for x in state_dict["param_groups"]]
    return state_dict | {"state": state, "param_groups": groups}
