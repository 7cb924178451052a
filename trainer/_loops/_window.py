"""The gradient of the mean loss over the batches of one optimizer step."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from .._layouts._gradients import Sums
from .._layouts._optimizers import parameters_of
from .._metrics._values import Number, Term, unless_zero, widened
from .._team._team import Team

_NO_GRADIENT = (
    "step returned a 'loss' with no gradient, so training would change nothing. Compute it from the "
    "module's output without .item(), .detach() or no_grad, through some weight that is not frozen."
)
_SECOND_BACKWARD = (
    "The trainer calls zero_grad, backward and the optimizer's step, so step must only return the loss. "
    "Detach any tensor that it keeps for a later batch or update."
)


class Window:
    """The batches whose gradients add up to one optimizer step.

    The window's whole weight is unknown until its last batch. So each batch's total is divided by the first
    non-zero weight, and the gradients are rescaled once at the end. A window of one batch needs no rescaling,
    and its arithmetic is that of `loss.mean().backward()`.

    Weights that are tensors stay tensors, since reading one would make the host wait for the device.

    On several ranks, each does the same with its own weights, and `sums` weighs the ranks against each other.
    Where gradients flow between the ranks, all must divide alike, so they use the weights of all `coupled`.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        sums: Sums | None,
        scaler: torch.amp.GradScaler | None,
        coupled: Team | None,
    ) -> None:
        self.optimizer = optimizer
        self._sums = sums
        self.scaler = scaler
        self._coupled = coupled
        self._divisor: Number = 0
        self._weight: Number = 0
        self._lacked_gradient = False
        self._unscaled = False
        self.batches = 0

    @property
    def is_frozen(self) -> bool:
        """Asked in each step, so it stops at the first parameter that is not."""
        groups = self.optimizer.param_groups
        return not any(each.requires_grad for group in groups for each in group["params"])

    def add(self, terms: Mapping[str, Term] | None, *, last: bool) -> None:
        """Add a batch's gradient. `terms` is None for a batch with no samples on this rank."""
        if self.batches == 0:
            self.optimizer.zero_grad()
        loss = None if terms is None else _loss(terms)
        weight = 0 if loss is None else loss.weight
        if self._coupled is not None:
            total = np.array([float(weight)])
            self._coupled.start_sum(total, "summing the loss's weights").wait()
            weight = float(total[0])
        if self.batches == 0:
            self._divisor = self._weight = weight
        else:
            self._divisor = unless_zero(self._divisor, self._divisor, otherwise=weight)
            self._weight = self._weight + weight
        self.batches += 1
        if self._sums is not None:
            self._sums.note_parameters()
        if self._sums is not None and last:
            with self._sums.overlapping(self._divisor, self._weight):
                self._backward(loss)
        else:
            self._backward(loss)

    def close(self) -> None:
        """Leave the gradients as those of the window's mean loss, and start a new window."""
        if self._sums is not None:
            self._sums.finish()
            if self._lacked_gradient and not self._has_gradient():
                raise ValueError(_NO_GRADIENT)
        elif self.batches > 1:
            self._rescale(self._divisor / unless_zero(self._weight, self._weight, otherwise=1.0))
        if self.scaler is not None and self._has_gradient():
            self.scaler.scale(torch.zeros((), device=parameters_of(self.optimizer)[0].device))  # starts it
            self.scaler.unscale_(self.optimizer)
            self._unscaled = True
        self.batches, self._lacked_gradient = 0, False

    def step(self) -> None:
        """Update the weights, unless a scaled gradient has overflowed."""
        if self.scaler is not None and self._unscaled:
            self._unscaled = False
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()

    def _has_gradient(self) -> bool:
        return any(each.grad is not None for each in parameters_of(self.optimizer))

    def _backward(self, loss: Term | None) -> None:
        if loss is None:
            return
        if loss.values.requires_grad:
            divisor = unless_zero(loss.weight, self._divisor, otherwise=math.inf)
            share = _share(loss, divisor)
            try:
                torch.autograd.backward(share if self.scaler is None else self.scaler.scale(share))
            except RuntimeError as error:
                if "backward through the graph a second time" in str(error):
                    error.add_note(_SECOND_BACKWARD)
                raise
        elif not self.is_frozen and loss.weight != 0:
            if self._sums is None:
                raise ValueError(_NO_GRADIENT)
            self._lacked_gradient = True  # no fault if another rank's samples have one

    def _rescale(self, factor: Number) -> None:
        if not isinstance(factor, torch.Tensor) and factor == 1:
            return
        for parameter in parameters_of(self.optimizer):
            if parameter.grad is not None:
                parameter.grad.mul_(factor)


def _loss(terms: Mapping[str, Term]) -> Term:
    if "loss" not in terms:
        raise ValueError(
            f"step returned {list(terms)} but no 'loss', so there is nothing to minimise. "
            "Return the value to minimise under the name 'loss'."
        )
    return terms["loss"]


def _share(loss: Term, divisor: Number) -> torch.Tensor:
    """The batch's total over the divisor."""
    values = widened(loss.values)
    if not isinstance(divisor, torch.Tensor) and divisor == values.numel() * loss.repeats:
        return values.mean() if values.ndim else values
    if values.ndim:
        return values.sum() / divisor
    return values / (divisor if loss.repeats == 1 else divisor / loss.repeats)
