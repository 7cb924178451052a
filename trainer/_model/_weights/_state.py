"""What is known of a model's weights besides their values: what is due, frozen, loaded or under way."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ....store._internal import Pending
from ..._checks import some, type_and_shape
from ..._layouts._layout import Layout
from ..._layouts._placement import Placement
from ._initialization import Initialization
from ._loading import LoadReport, load

_RECONCILING = "reconciling weights"


class WeightState:
    """The inside of `Weights`, which each of its groups and weights shares."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.parts = placement.parts
        self.initialization = Initialization(placement)
        self.freezing = Freezing(placement)
        self._reconciling: list[Reconciliation] = []
        #: What has been loaded since the last training, and how to load it again.
        self._loads: list[tuple[Path, Callable[[], LoadReport]]] = []

    def initialize(self, seed: int) -> None:
        """Apply the initializers that are still due. A trainer calls this before placing the model."""
        self.finish_reconciling()
        self.initialization.apply(seed)
        self.freezing.begin()

    def load(
        self, path: Path, patterns: Collection[str], key: str | None, rename: Callable[[str], str] | None
    ) -> LoadReport:
        self.finish_reconciling()
        with self.initialization.overlooking_writes():
            report = load(self.placement.layout, path, patterns, key, rename)
        for name in self.parts.first_names().keys() & report.loaded:
            self.initialization.settle(name)
        source = report.path.resolve()
        self._loads.append((source, partial(self.load, source, patterns, key, rename)))
        return report

    def forget_loads(self) -> None:
        self._loads = []

    def repeat_loads(self, run_dir: Path | None) -> bool:
        """A run's newest checkpoint has replaced the weights. Whether some of its others are put back.

        A load from elsewhere gave way for good: it is usually where the run started from.
        """
        loads, self._loads = self._loads, []
        for source, repeat in loads:
            if run_dir in source.parents and source.is_dir():
                repeat()
            else:
                self.placement.layout.team.log(
                    logging.WARNING,
                    "The weights loaded from %r are replaced by the newest checkpoint in %r. To use them "
                    "instead, make a Trainer without that run_dir.",
                    *(str(source), str(run_dir)),
                )
        return bool(self._loads)

    def reconcile(self, names: Sequence[str], *, blocking: bool) -> "Reconciliation":
        if blocking:
            self.finish_reconciling()
        started = Reconciliation(self.placement.layout, names, blocking=blocking)
        self._reconciling = [each for each in (*self._reconciling, started) if each._sums]
        return started

    def finish_reconciling(self) -> None:
        while self._reconciling:
            self._reconciling.pop(0).wait()


class Freezing:
    """A script that is run again repeats what it froze before training, but not what a callback did since.

    So checkpoints hold the weights that have been frozen or unfrozen since a trainer first saw the model.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._at_first: dict[str, bool] | None = None
        self._changed: set[str] = set()

    def begin(self) -> None:
        if self._at_first is None:
            self._at_first = self._now()

    def set(self, name: str, frozen: bool) -> None:
        parameter = self._placement.parts.module.get_parameter(name)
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
            if names:
                message = "As in the checkpoint, these weights are %s: %s."
                self._placement.layout.team.log(logging.INFO, message, word, some(names))

    def _now(self) -> dict[str, bool]:
        named = self._placement.parts.module.named_parameters()
        return {name: not each.requires_grad for name, each in named}


class _Sum(NamedTuple):
    held: torch.Tensor
    total: torch.Tensor
    replicas: int
    pending: Pending


class Reconciliation:
    """Means that are under way. The weights keep their values until `wait` is called."""

    def __init__(self, layout: Layout, names: Sequence[str], *, blocking: bool) -> None:
        parameters = {name: layout.parts.module.get_parameter(name) for name in names}
        if blocking and layout.team.several:
            shapes = {repr(name): type_and_shape(x.dtype, layout.shape(x)) for name, x in parameters.items()}
            layout.team.agree(_RECONCILING, shapes)
        self._sums: list[_Sum] = []
        for parameter in parameters.values():
            team = layout.replicas(parameter)
            if team is None or not team.several:
                continue
            # Through `data`, so that a mean of first values does not count as a write that ends initializers.
            held = parameter.data
            # In double precision, so that a narrower type does not overflow and equal copies stay equal.
            # Types change only on the host, since Apple's GPUs have no doubles.
            wide = torch.promote_types(held.dtype, torch.float64)
            total = torch.empty(held.shape, dtype=wide, device="cpu")
            pending = team.start_sum(total.copy_(held.cpu()).numpy(), _RECONCILING)
            self._sums.append(_Sum(held, total, team.ranks.size, pending))
            if blocking:  # one at a time, to need little memory
                self.wait()

    def wait(self) -> None:
        """Return once each weight holds the mean of the values that the ranks had at the start."""
        while self._sums:
            held, total, replicas, pending = self._sums[0]
            pending.wait()
            mean = total.div_(replicas)
            held.copy_((mean if torch.can_cast(mean.dtype, held.dtype) else mean.round()).to(held.dtype))
            del self._sums[0]
