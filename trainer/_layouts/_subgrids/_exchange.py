"""Sending tensors between ranks so that their gradients come back.

They travel as bytes through the host, whatever their type and device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..._team._team import Team

T = TypeVar("T")


@dataclass(frozen=True)
class Form:
    """What a rank must know of a tensor to receive it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.requires_grad and torch.is_grad_enabled())

    def empty(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="cpu")


class Trip(NamedTuple):
    """One tensor's way from a rank to a rank, which may be the same."""

    source: int
    target: int
    branch: int
    form: Form

    def back(self) -> "Trip":
        return self._replace(source=self.target, target=self.source)


def _carry(
    team: Team, trips: Sequence[Trip], leaving: dict[Trip, torch.Tensor], doing: str
) -> dict[Trip, torch.Tensor]:
    """The tensors that arrive here, none of which shares memory. All ranks pass the same `trips`."""
    rank, arriving, outgoing, incoming = team.ranks.rank, {}, [], []
    for trip in trips:
        if trip.source == rank == trip.target:
            arriving[trip] = leaving[trip].detach().clone(memory_format=torch.contiguous_format)
        elif trip.source == rank:
            outgoing.append((trip.target, _bytes(_on_host(leaving[trip]))))
        elif trip.target == rank:
            arriving[trip] = trip.form.empty()
            incoming.append((trip.source, _bytes(arriving[trip])))
    team.group.meetings.start_transfers(outgoing, incoming, doing).wait()
    return arriving


def from_rank(team: Team, root: int, value: T, doing: str) -> T:
    """The root's value: tensors, and dicts and lists of them. On the other ranks they arrive on the CPU."""
    leads = team.ranks.rank == root
    leaves, structure = tree_flatten(value if leads else None)
    outline = team.meet(doing, tree_unflatten(map(_outlined, leaves), structure))[root]
    forms, structure = tree_flatten(outline)
    for number, form in enumerate(forms):
        if isinstance(form, Form):
            forms[number] = _on_host(leaves[number]) if leads else form.empty()
            team.group.training.start_broadcast(_bytes(forms[number]), doing, root).wait()
            if leads:
                forms[number] = None  # a copy from the GPU need not be kept
    received: T = value if leads else tree_unflatten(forms, structure)
    return received


def _outlined(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return Form.of(leaf) if leaf.layout == torch.strided else leaf.cpu()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu").resolve_conj().resolve_neg().contiguous()


def _bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    # A contiguous tensor of one value may have any stride, which `view` would refuse.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


class _Plan(NamedTuple):
    team: Team
    trips: Sequence[Trip]
    leaving: list[Trip]
    arriving: list[Trip]
    device: torch.device
    what: str


class Chain:
    """Exchanges whose backward passes every rank makes, in the same order.

    Autograd visits only what a rank's own loss depends on, and a rank may owe a gradient that it has no use
    for. So each exchange takes a token from the one before and passes one on, and `tie` makes the loss
    depend on the last.
    """

    def __init__(self, team: Team) -> None:
        self._team = team
        self._token: torch.Tensor | None = None

    def exchange(
        self, trips: Sequence[Trip], leaving: dict[Trip, torch.Tensor], device: torch.device, what: str
    ) -> dict[Trip, torch.Tensor]:
        """The tensors that arrive here, on `device`. All ranks pass the same `trips`."""
        arriving = [trip for trip in trips if trip.target == self._team.ranks.rank]
        plan = _Plan(self._team, trips, list(leaving), arriving, device, what)
        if not any(trip.form.needs_gradient for trip in trips):
            return dict(zip(arriving, _send(plan, list(leaving.values())), strict=True))
        if self._token is None:
            self._token = torch.zeros((), device=device, requires_grad=True)
        self._token, *arrived = _Exchange.apply(plan, self._token, *leaving.values())  # type: ignore[no-untyped-call]
        return dict(zip(arriving, arrived, strict=True))

    def tie(self, loss: torch.Tensor) -> torch.Tensor:
        if self._token is None:
            return loss
        tied: torch.Tensor = _Tie.apply(loss if loss.is_floating_point() else loss.float(), self._token)  # type: ignore[no-untyped-call]
        return tied


def _send(plan: _Plan, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    leaving = dict(zip(plan.leaving, tensors, strict=True))
    arrived = _carry(plan.team, plan.trips, leaving, f"sending {plan.what}")
    return [arrived[trip].to(plan.device) for trip in plan.arriving]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, token: torch.Tensor, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.plan, ctx.devices = plan, [tensor.device for tensor in tensors]
        # An unused result must leave its branch without gradients, or momentum and decay would move it.
        ctx.set_materialize_grads(False)
        arrived = _send(plan, tensors)
        ctx.mark_non_differentiable(
            *(x for x, trip in zip(arrived, plan.arriving, strict=True) if not trip.form.needs_gradient)
        )
        return token.clone(), *arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        plan: _Plan = ctx.plan
        doing = f"returning the gradients of {plan.what}"
        own = {trip.back(): x for trip, x in zip(plan.arriving, gradients, strict=True) if x is not None}
        trips = [trip for each in plan.team.meet(doing, list(own)) for trip in each]
        arrived = _carry(plan.team, trips, own, doing)
        found = [arrived.get(trip.back()) for trip in plan.leaving]
        moved = [x if x is None else x.to(device) for x, device in zip(found, ctx.devices, strict=True)]
        return None, None, *moved


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, token: torch.Tensor) -> torch.Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
