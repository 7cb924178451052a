"""What is minimised: the sum of scaled terms, plus L2."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ._values import Term, as_terms

if TYPE_CHECKING:
    from ._model import Model


class Objective:
    def __init__(self, model: "Model", scales: Mapping[str, float] | None, l2: float) -> None:
        self._model = model

    def terms(self, returned: Any, size: int) -> dict[str, Term]:
        """The values that `step` returned for a local batch of `size` samples, with `loss` among them."""
        return as_terms(returned, size)

    def add_penalty_gradient(self, optimizer: torch.optim.Optimizer) -> None:
        """Called once per optimizer step, when the gradients are complete."""
