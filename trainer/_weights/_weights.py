"""A model's parameters by name."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._model import Model


class Weights:
    def __init__(self, model: "Model") -> None:
        self._model = model

    def _initialize(self, seed: int) -> None:
        """Apply the initializers that are still due. A trainer calls this before placing the model."""
