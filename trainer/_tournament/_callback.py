"""What a user passes to have the trainers of a job compete."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .._checks import check_count
from .._model._model import Model
from .._state._callback import Callback
from .._state._context import Context

if TYPE_CHECKING:
    from ._rounds import Rounds

Mutation = Callable[[Model, np.random.Generator], object]


class Tournament(Callback):
    """Has the trainers of `world().split(n)` meet in pairs, and each adopt its partner's model if better.

    Each trainer scores both models on its own `tournament` loader.

    Args:
        steps: How many optimizer steps a trainer takes between rounds.
        metrics: For each value that counts, whether `"min"` or `"max"` is better. The partner's model must be
            strictly better on all. The default is `{"loss": "min"}`.
        mutate: `mutate(model, rng)` is called after an adoption, with the same NumPy generator on all the
            trainer's ranks. It may change the weights and the optimizer's settings.

    Attributes:
        scores: After `train`, the metrics of each trainer's final model on its tournament data.
        best: After `train`, the trainer whose score is best on the first metric; the others break ties.
    """

    def __init__(
        self,
        *,
        steps: int,
        metrics: Mapping[str, Literal["min", "max"]] | None = None,
        mutate: Mutation | None = None,
    ) -> None:
        check_count("steps", steps, least=1)
        metrics = {"loss": "min"} if metrics is None else metrics
        if not (
            isinstance(metrics, Mapping) and metrics and all(x in ("min", "max") for x in metrics.values())
        ):
            raise ValueError(
                f"metrics={metrics!r} does not say which model is better. Pass 'min' or 'max' for each value "
                "that counts, as in {'loss': 'min'}."
            )
        if not (mutate is None or callable(mutate)):
            raise TypeError(f"mutate is {mutate!r}. Pass a function mutate(model, rng).")
        self.scores: list[dict[str, float]] = []
        self.best: int | None = None
        self._steps = int(steps)
        self._metrics = dict(metrics)
        self._mutate = mutate
        #: The rounds of the call of `train` that is under way.
        self._rounds: Rounds | None = None
        #: How many rounds the job has played.
        self._count = 0
        #: The step of each model's latest round.
        self._played: dict[str, int] = {}
        #: The call of `train` that a callback has stopped.
        self._stopped_in: str | None = None

    def on_train_begin(self, context: Context) -> None:
        self._stopped_in = None
        if context.step == 0:
            self._played.pop(context.model.name, None)

    def on_train_end(self, context: Context) -> None:
        if context._stopping and self._rounds is not None:
            self._stopped_in = self._rounds.call

    def state_dict(self) -> dict[str, Any]:
        return {"played": dict(self._played), "stopped_in": self._stopped_in}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._played, self._stopped_in = dict(state["played"]), state["stopped_in"]
