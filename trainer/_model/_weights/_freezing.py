"""Freezing, and what a checkpoint must hold of it."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ._tensors import some

if TYPE_CHECKING:
    from .._model import Model

logger = logging.getLogger("headrace.trainer")


class Freezing:
    """A script that is run again repeats what it froze before training, but not what a callback did since.

    So checkpoints hold the weights that have been frozen or unfrozen since a trainer first saw the model.
    """

    def __init__(self, model: "Model") -> None:
        self._model = model
        self._at_first: dict[str, bool] | None = None
        self._changed: set[str] = set()

    def begin(self) -> None:
        if self._at_first is None:
            self._at_first = self._now()

    def set(self, name: str, frozen: bool) -> None:
        parameter = self._model.module.get_parameter(name)
        parameter.requires_grad_(not frozen)
        if frozen:
            parameter.grad = None  # an optimizer passes over it then, with its momentum and decay
        if self._at_first is not None:
            self._changed.add(name)

    def state_dict(self) -> dict[str, bool]:
        first = self._at_first or {}
        return {
            name: frozen
            for name, frozen in self._now().items()
            if name in self._changed or frozen != first.get(name, frozen)
        }

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        before = self._now()
        for name in state.keys() & before.keys():
            self.set(name, state[name])
        for frozen, word in ((True, "frozen"), (False, "unfrozen")):
            names = [name for name in before if before[name] != frozen == state.get(name)]
            if names and self._model._layout.team.leads:
                logger.info("As in the checkpoint, these weights are %s: %s.", word, some(names))

    def _now(self) -> dict[str, bool]:
        return {name: not each.requires_grad for name, each in self._model.module.named_parameters()}
