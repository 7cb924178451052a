"""A model's weights by name: all of them, or some to act on together."""

import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from torch.optim import Optimizer

from ..._checks import hint, matches
from ._initialization import Initializer
from ._loading import LoadReport
from ._reassigning import Assigned, reassign
from ._state import Reconciliation, WeightState
from ._weight import Weight


class _Unknown(KeyError):
    """Shows its message as a sentence, where `KeyError` would quote it."""

    __str__ = Exception.__str__


class Group(Mapping[str, Weight]):
    """Weights by name. A tied parameter is listed once, and found under each of its names."""

    __slots__ = ("_chosen", "_label", "_state")

    def __init__(self, state: WeightState, chosen: frozenset[str] | None, label: str) -> None:
        self._state = state
        self._chosen = chosen
        self._label = label

    def __getitem__(self, name: str) -> Weight:
        names = self._names()
        if name not in names:
            raise _Unknown(f"{self._state.parts.name!r} has no weight {name!r} here. {hint(name, names)}")
        return Weight(self._state, names[name])

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(self._names().values()))

    def __len__(self) -> int:
        return len(set(self._names().values()))

    def __repr__(self) -> str:
        return f"<{len(self)} weights of {self._state.parts.name!r}>"

    def __str__(self) -> str:
        return "\n".join(map(str, self._weights()))

    def matching(self, pattern: str, *more: str) -> "Group":
        """Those whose names fit a shell pattern such as `"*.bias"`, or that lie in a submodule that does."""
        names, patterns = self._names(), (pattern, *more)
        return Group(self._state, frozenset(names[x] for x in matches(patterns, names)), ",".join(patterns))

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
        reassign(self._state.placement, list(self), optimizer, label=self._label)

    def freeze(self) -> None:
        for weight in self._weights():
            weight.freeze()

    def unfreeze(self) -> None:
        """Integer weights can have no gradient, and stay frozen."""
        for weight in self._weights():
            if weight.dtype.is_floating_point or weight.dtype.is_complex:
                weight.unfreeze()

    def reconcile(self, *, blocking: bool = True) -> Reconciliation:
        return self._state.reconcile(list(self), blocking=blocking)

    def _names(self) -> dict[str, str]:
        names, chosen = self._state.parts.first_names(), self._chosen
        return names if chosen is None else {name: first for name, first in names.items() if first in chosen}

    def _weights(self) -> list[Weight]:
        return [Weight(self._state, name) for name in self]


class Weights(Group):
    """A model's parameters, by their `named_parameters` names."""

    __slots__ = ()

    def __init__(self, state: WeightState, initializers: Mapping[str, Initializer] | None) -> None:
        super().__init__(state, None, "*")
        if not isinstance(initializers, Mapping | None):
            raise TypeError(f"initializers is {initializers!r}. Pass a dict of patterns and initializers.")
        for pattern, initializer in (initializers or {}).items():
            self.matching(pattern).initializer = initializer

    def load(
        self,
        path: str | os.PathLike[str],
        *patterns: str,
        key: str | None = None,
        rename: Callable[[str], str] | None = None,
    ) -> LoadReport:
        """Take weights and buffers by name, and report what did not fit. If it fails, nothing has changed.

        Args:
            path: A run folder, one of its checkpoints, a `.safetensors` file or a torch file.
            patterns: Which of this model's names to load, as for `matching`; by default all.
            key: Which of a checkpoint's models, or which entry of a torch file, holds them.
            rename: Turns a name in the file into this model's.
        """
        return self._state.load(Path(path).expanduser(), patterns, key, rename)
