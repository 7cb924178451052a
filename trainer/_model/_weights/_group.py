"""Some of a model's weights, to act on together."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from torch.optim import Optimizer

from ._initialization import Initializer
from ._names import first_names, hint, matches
from ._reassigning import Assigned, reassign
from ._reconciling import Reconciliation
from ._weight import Weight

if TYPE_CHECKING:
    from .._model import Model


class _Unknown(KeyError):
    """Shows its message as a sentence, where `KeyError` would quote it."""

    __str__ = Exception.__str__


class Group(Mapping[str, Weight]):
    """Weights by name. A tied parameter is listed once, and found under each of its names."""

    __slots__ = ("_chosen", "_label", "_model")

    def __init__(self, model: "Model", chosen: frozenset[str] | None, label: str) -> None:
        self._model = model
        self._chosen = chosen
        self._label = label

    def __getitem__(self, name: str) -> Weight:
        names = self._names()
        if name not in names:
            raise _Unknown(f"{self._model.name!r} has no weight {name!r} here. {hint(name, names)}")
        return Weight(self._model, names[name])

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(self._names().values()))

    def __len__(self) -> int:
        return len(set(self._names().values()))

    def __repr__(self) -> str:
        return f"<{len(self)} weights of {self._model.name!r}>"

    def __str__(self) -> str:
        return "\n".join(map(str, self._weights()))

    def matching(self, pattern: str, *more: str) -> "Group":
        """Those whose names fit a shell pattern such as `"*.bias"`, or that lie in a submodule that does."""
        names, patterns = self._names(), (pattern, *more)
        return Group(self._model, frozenset(names[x] for x in matches(patterns, names)), ",".join(patterns))

    @property
    def initializer(self) -> Initializer | None:
        """The one that they all have, or else None. Assigning gives it to each."""
        first, *rest = [weight.initializer for weight in self._weights()] or [None]
        return first if all(each == first for each in rest) else None

    @initializer.setter
    def initializer(self, initializer: Initializer | None) -> None:
        for weight in self._weights():
            weight.initializer = initializer

    @property
    def optimizer(self) -> Optimizer | None:
        """The one that they all have, or else None. An assigned function makes one optimizer for them all."""
        found = {weight.optimizer for weight in self._weights()}
        return found.pop() if len(found) == 1 else None

    @optimizer.setter
    def optimizer(self, optimizer: Assigned) -> None:
        reassign(self._model, list(self), optimizer, label=self._label)

    def freeze(self) -> None:
        for weight in self._weights():
            weight.freeze()

    def unfreeze(self) -> None:
        """Integer weights can have no gradient, and stay frozen."""
        for weight in self._weights():
            if weight.dtype.is_floating_point or weight.dtype.is_complex:
                weight.unfreeze()

    def reconcile(self, *, blocking: bool = True) -> Reconciliation:
        return self._model.weights._reconcile(list(self), blocking=blocking)

    def _names(self) -> dict[str, str]:
        names, chosen = first_names(self._model.module), self._chosen
        return names if chosen is None else {name: first for name, first in names.items() if first in chosen}

    def _weights(self) -> list[Weight]:
        return [Weight(self._model, name) for name in self]
