"""Sending tensors between ranks so that their gradients come back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from ..._team._team import Team
from ._transport import Trip, carry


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
        tied: torch.Tensor = _Tie.apply(loss if loss.is_floating_point() else loss.double(), self._token)  # type: ignore[no-untyped-call]
        return tied


def _send(plan: _Plan, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    leaving = dict(zip(plan.leaving, tensors, strict=True))
    arrived = carry(plan.team, plan.trips, leaving, f"sending {plan.what}")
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
        arrived = carry(plan.team, trips, own, doing)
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
