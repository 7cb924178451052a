"""All of a model's weights."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ._freezing import Freezing
from ._group import Group
from ._initialization import Initialization, Initializer
from ._loading import LoadReport, load
from ._reconciling import Reconciliation

if TYPE_CHECKING:
    from .._model import Model

logger = logging.getLogger("headrace.trainer")


class Weights(Group):
    """A model's parameters, by their `named_parameters` names."""

    __slots__ = ("_freezing", "_initialization", "_loads", "_reconciling")

    def __init__(self, model: "Model", initializers: Mapping[str, Initializer] | None) -> None:
        super().__init__(model, None, "*")
        self._freezing = Freezing(model)
        self._initialization = Initialization(model)
        self._reconciling: list[Reconciliation] = []
        #: What has been loaded since the last training, and how to load it again.
        self._loads: list[tuple[Path, Callable[[Weights], LoadReport]]] = []
        if not isinstance(initializers, Mapping | None):
            raise TypeError(f"initializers is {initializers!r}. Pass a dict of patterns and initializers.")
        for pattern, initializer in (initializers or {}).items():
            for name in self.matching(pattern):
                self._initialization.choose(name, initializer)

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
        self._finish_reconciling()
        with self._initialization.overlooking_writes():
            report = load(self._model, Path(path).expanduser(), patterns, key, rename)
        for name in self._names().keys() & report.loaded:
            self._initialization.settle(name)
        source = report.path.resolve()
        self._loads.append((source, lambda own: own.load(source, *patterns, key=key, rename=rename)))
        return report

    def _repeat_loads(self, run_dir: Path | None) -> bool:
        """A run's newest checkpoint has replaced the weights. Whether some of its others are put back.

        A load from elsewhere gave way for good: it is usually where the run started from.
        """
        loads, self._loads = self._loads, []
        for source, repeat in loads:
            if run_dir in source.parents and source.is_dir():
                repeat(self)
            elif self._model._layout.team.leads:
                logger.warning(
                    "The weights loaded from %r are replaced by the newest checkpoint in %r. To use them "
                    "instead, make a Trainer without that run_dir.",
                    *(str(source), str(run_dir)),
                )
        return bool(self._loads)

    def _initialize(self, seed: int) -> None:
        """Apply the initializers that are still due. A trainer calls this before placing the model."""
        self._finish_reconciling()
        self._initialization.apply(seed)
        self._freezing.begin()

    def _reconcile(self, names: Sequence[str], *, blocking: bool) -> Reconciliation:
        if blocking:
            self._finish_reconciling()
        started = Reconciliation(self._model, names, blocking=blocking)
        self._reconciling = [each for each in (*self._reconciling, started) if not each._finished]
        return started

    def _finish_reconciling(self) -> None:
        while self._reconciling:
            self._reconciling.pop(0).wait()
