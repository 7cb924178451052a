"""Limiting the size of gradients."""

import math

import torch

from .._layouts._optimizers import parameters_of
from .._layouts._shards import held_values
from .._model._model import model_core
from .._state._callback import Callback
from .._state._context import Context

#: Keeps a zero norm from dividing, as in `torch.nn.utils.clip_grad_norm_`.
_EPSILON = 1e-6


class ClipGradients(Callback):
    """Clips the complete gradients of the optimizer that is about to step. Give one of the two limits.

    Args:
        norm: Scale them down to this Euclidean norm, taken over all of them as one vector.
        value: Clamp each number to between `-value` and `value`.
    """

    def __init__(self, *, norm: float | None = None, value: float | None = None) -> None:
        if (norm is None) == (value is None):
            raise TypeError("ClipGradients needs exactly one limit. Pass either norm= or value=.")
        name, limit = ("value", value) if norm is None else ("norm", norm)
        if limit is None or isinstance(limit, bool | str) or not 0 < limit < math.inf:
            raise ValueError(f"{name}={limit!r} cannot limit a gradient. Pass a finite number above 0.")
        self._by_norm = norm is not None
        self._limit = float(limit)

    def __repr__(self) -> str:
        return f"ClipGradients({'norm' if self._by_norm else 'value'}={self._limit:g})"

    def on_backward_end(self, context: Context) -> None:
        assert context.optimizer is not None
        parameters = parameters_of(context.optimizer)
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()  # or a row's parts would be clamped one by one
        gradients = [held_values(each.grad) for each in parameters if each.grad is not None]
        if self._by_norm:
            # Also with no gradients here, since the norm may be over other ranks' too.
            norm = model_core(context.model).layout.gradient_norm(parameters, 2.0)
            # Always multiplying, if only by 1, spares the host from waiting for the norm.
            _scale(gradients, (self._limit / (norm + _EPSILON)).clamp(max=1.0))
        else:
            for gradient in gradients:
                real = torch.view_as_real(gradient) if gradient.is_complex() else gradient
                real.clamp_(-self._limit, self._limit)


def _scale(gradients: list[torch.Tensor], factor: torch.Tensor) -> None:
    for device in {gradient.device for gradient in gradients}:
        torch._foreach_mul_([each for each in gradients if each.device == device], factor.to(device))
