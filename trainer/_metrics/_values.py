"""What a step function returns, brought to one form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

Number = torch.Tensor | float

#: The keys that a line of metrics.jsonl uses for itself.
RESERVED_NAMES = frozenset({"mode", "epoch", "step", "samples", "model"})


@dataclass(frozen=True)
class Mean:
    """A value that is a mean over something other than samples: tokens, say, or unmasked pixels.

    The reported value and the gradient are those of the summed totals divided by the summed weights. A batch
    of zero weight adds nothing to either.
    """

    total: torch.Tensor | float
    weight: torch.Tensor | float


class Term(NamedTuple):
    """One batch's share of a mean: `values.sum() * repeats`, out of `weight`.

    A mean over the batch keeps its size in `repeats`. Multiplying by it and dividing again would round, and
    the gradient would no longer be that of a plain loop.
    """

    values: torch.Tensor
    repeats: int
    weight: Number

    def detached(self) -> "Term":
        """A copy, since the values may be a parameter or a buffer, which is about to change."""
        values = self.values.detach() if self.values.requires_grad else self.values
        return Term(values.clone(), self.repeats, self.weight)


def as_terms(returned: Any, size: int, widest: torch.dtype) -> dict[str, Term]:
    """The named values that `step` returned for a local batch of `size` samples.

    Weights and plain numbers get the type `widest`, since they meet the device's tensors in the loss.
    """
    if type(returned) is dict or isinstance(returned, Mapping):
        return {checked_name(name): _as_term(name, value, size, widest) for name, value in returned.items()}
    if isinstance(returned, torch.Tensor | Mean):
        return {"loss": _as_term("loss", returned, size, widest)}
    raise TypeError(
        f"step returned a {type(returned).__name__}, whose values have no names. "
        "Return a mapping such as {'loss': loss}."
    )


def widened(values: torch.Tensor) -> torch.Tensor:
    """The values in a type that can hold their sum and their mean."""
    return values if values.dtype in (torch.float32, torch.float64) or values.is_complex() else values.float()


def unless_zero(test: Number, value: Number, *, otherwise: Number) -> Number:
    """A choice that does not make the host wait for the device."""
    if isinstance(test, torch.Tensor):
        return torch.where(test != 0, value, otherwise)
    return value if test else otherwise


def checked_name(name: object, subject: str = "step returned a value") -> str:
    if not (isinstance(name, str) and name.isprintable()):
        raise TypeError(f"{subject} named {name!r}, which cannot be logged. Use printable text.")
    if name in RESERVED_NAMES:
        raise ValueError(
            f"{subject} named {name!r}, which would hide the log's own {name!r}. "
            f"Use a name other than {', '.join(sorted(RESERVED_NAMES))}."
        )
    return name


def _as_term(name: str, value: Any, size: int, widest: torch.dtype) -> Term:
    if type(value) is torch.Tensor and not value.dtype.is_complex:
        values = value
    elif isinstance(value, Mean):
        return _weighted_term(name, value, widest)
    else:
        values = _as_tensor(name, value, widest)
    if values.ndim == 0:
        return Term(values, size, size)
    if values.shape[0] == values.numel() == size:
        return Term(values, 1, size)
    raise ValueError(
        f"step returned {name!r} with shape {tuple(values.shape)} for a batch of {size} samples, so its mean "
        f"is ambiguous. Return one value per sample (shape ({size},)), one mean over the batch (shape ()), "
        "or Mean(total, weight)."
    )


def _weighted_term(name: str, mean: Mean, widest: torch.dtype) -> Term:
    total, weight = _as_tensor(name, mean.total, widest), _as_tensor(name, mean.weight, widest)
    if total.ndim or weight.ndim:
        raise ValueError(
            f"step returned {name!r} as a Mean with a total of shape {tuple(total.shape)} and a weight of "
            f"shape {tuple(weight.shape)}. Each must be one number: sum them over the batch."
        )
    return Term(total, 1, weight.detach().to(widest, copy=True))


def _as_tensor(name: str, value: Any, widest: torch.dtype) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if not value.is_complex():
            return value
    elif isinstance(value, int | float | list | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return torch.from_numpy(array.astype(np.float64)).to(widest)
    raise TypeError(
        f"step returned {name!r} as a {type(value).__name__} that does not hold real numbers, so it has no "
        "mean. Return a tensor, a number or Mean(total, weight)."
        + (" Arguments for a metric object need its name in Model(metrics=)." if type(value) is tuple else "")
    )
