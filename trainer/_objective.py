"""The gradient of the mean loss over the batches of one optimizer step."""

import math
from collections.abc import Mapping

import torch

from ._values import Number, Term


class Window:
    """The batches whose gradients add up to one optimizer step.

    The window's whole weight is unknown until its last batch. So each batch's total is divided by the first
    non-zero weight, and the gradients are rescaled once at the end. A window of one batch needs no rescaling,
    and its arithmetic is that of `loss.mean().backward()`.

    Weights that are tensors stay tensors, since reading one would make the host wait for the device.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._divisor: Number = 0
        self._weight: Number = 0
        self.batches = 0

    def add(self, terms: Mapping[str, Term] | None) -> None:
        """Add a batch's gradient. `terms` is None for a batch with no samples on this rank."""
        if self.batches == 0:
            self._optimizer.zero_grad()
        loss = None if terms is None else _loss(terms)
        weight = _global_weight(loss)
        if self.batches == 0:
            self._divisor = self._weight = weight
        else:
            self._divisor = _unless_zero(self._divisor, self._divisor, otherwise=weight)
            self._weight = self._weight + weight
        self.batches += 1
        if loss is not None:
            _backward(loss, _unless_zero(weight, self._divisor, otherwise=math.inf))

    def close(self) -> None:
        """Leave the gradients as those of the window's mean loss, and start a new window."""
        if self.batches > 1:
            self._rescale(self._divisor / _unless_zero(self._weight, self._weight, otherwise=1.0))
        self.batches = 0

    def _rescale(self, factor: Number) -> None:
        if not isinstance(factor, torch.Tensor) and factor == 1:
            return
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)


def _global_weight(loss: Term | None) -> Number:
    """A batch's weight summed over all ranks; in one process, its own."""
    return 0 if loss is None else loss.weight


def _loss(terms: Mapping[str, Term]) -> Term:
    if "loss" not in terms:
        raise ValueError(
            f"step returned {list(terms)} but no 'loss', so there is nothing to minimise. "
            "Return the value to minimise under the name 'loss'."
        )
    return terms["loss"]


def _backward(loss: Term, divisor: Number) -> None:
    if not loss.values.requires_grad:
        if loss.weight == 0:
            return
        raise ValueError(
            "step returned a 'loss' with no gradient, so training would change nothing. Compute it from the "
            "module's output without .item(), .detach() or no_grad, and leave some parameter unfrozen."
        )
    _share(loss, divisor).backward()  # type: ignore[no-untyped-call]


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
