"""The gradient of the mean loss over the batches of one optimizer step."""

import math
from collections.abc import Iterator, Mapping

import torch

from ._gradients import GradientSums
from ._values import Number, Term

_NO_GRADIENT = (
    "step returned a 'loss' with no gradient, so training would change nothing. Compute it from the "
    "module's output without .item(), .detach() or no_grad, and leave some parameter unfrozen."
)


class Window:
    """The batches whose gradients add up to one optimizer step.

    The window's whole weight is unknown until its last batch. So each batch's total is divided by the first
    non-zero weight, and the gradients are rescaled once at the end. A window of one batch needs no rescaling,
    and its arithmetic is that of `loss.mean().backward()`.

    Weights that are tensors stay tensors, since reading one would make the host wait for the device.

    On several ranks, each does the same with its own weights, and `sums` weighs the ranks against each other.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, sums: GradientSums | None) -> None:
        self._optimizer = optimizer
        self._sums = sums
        self._divisor: Number = 0
        self._weight: Number = 0
        self._lacked_gradient = False
        self.batches = 0

    def add(self, terms: Mapping[str, Term] | None, *, last: bool) -> None:
        """Add a batch's gradient. `terms` is None for a batch with no samples on this rank."""
        if self.batches == 0:
            self._optimizer.zero_grad()
        loss = None if terms is None else _loss(terms)
        weight = 0 if loss is None else loss.weight
        if self.batches == 0:
            self._divisor = self._weight = weight
        else:
            self._divisor = _unless_zero(self._divisor, self._divisor, otherwise=weight)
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
            if self._lacked_gradient and not any(self._with_gradients()):
                raise ValueError(_NO_GRADIENT)
        elif self.batches > 1:
            self._rescale(self._divisor / _unless_zero(self._weight, self._weight, otherwise=1.0))
        self.batches, self._lacked_gradient = 0, False

    def _backward(self, loss: Term | None) -> None:
        if loss is None:
            return
        if loss.values.requires_grad:
            divisor = _unless_zero(loss.weight, self._divisor, otherwise=math.inf)
            _share(loss, divisor).backward()  # type: ignore[no-untyped-call]
        elif loss.weight != 0:
            if self._sums is None:
                raise ValueError(_NO_GRADIENT)
            self._lacked_gradient = True  # no fault if another rank's samples have one

    def _with_gradients(self) -> Iterator[bool]:
        return (each.grad is not None for group in self._optimizer.param_groups for each in group["params"])

    def _rescale(self, factor: Number) -> None:
        if not isinstance(factor, torch.Tensor) and factor == 1:
            return
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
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
    values = loss.values
    if not isinstance(divisor, torch.Tensor) and divisor == values.numel() * loss.repeats:
        return values.mean() if values.ndim else values
    if values.ndim:
        return values.sum() / divisor
    return values / (divisor if loss.repeats == 1 else divisor / loss.repeats)


def _unless_zero(test: Number, value: Number, *, otherwise: Number) -> Number:
    if isinstance(test, torch.Tensor):
        return torch.where(test != 0, value, otherwise)
    return value if test else otherwise
