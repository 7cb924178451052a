"""Making the ranks' copies of a model equal."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .._team._team import Team
from ._optimizers import load_in_place

Tensors = dict[str, torch.Tensor]


def copy_optimizer_state(team: Team, optimizer: torch.optim.Optimizer) -> None:
    doing = "copying rank 0's optimizer"
    if not team.anyone(bool(optimizer.state), doing):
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
        self._are_own = False
        self._own: Tensors = {}
        self._leaders: Tensors = {}

    @contextmanager
    def as_leaders(self, team: Team) -> Iterator[None]:
        were_own = self._are_own
        self.take_leaders(team)
        try:
            yield
        finally:
            if were_own:
                self.take_own()

    def take_leaders(self, team: Team) -> None:
        if not team.several:
            return
        held = self._held()
        others = {name: value.clone() for name, value in self._elsewhere().items()}
        leaders = team.from_leader(held, "copying rank 0's buffers") | others
        if team.leads:
            self._put(others)
        else:
            if self._are_own:
                self._own = {name: value.to("cpu", copy=True) for name, value in held.items()}
            else:
                self._own = self._own_if_unchanged(leaders)
            self._leaders = leaders
            self._put(leaders)
        self._are_own = False

    def take_own(self) -> None:
        if self._own:
            self._put(self._own_if_unchanged(self._held()))
        self._own, self._leaders, self._are_own = {}, {}, True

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
