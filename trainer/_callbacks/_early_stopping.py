"""Ending training when validation no longer improves."""

import logging
import math
from typing import Any

from ...pipeline._internal import whole_number
from .._resuming._run_state import run_of
from .._state._context import Context
from .._state._course import Validation
from ._built_in import Direction, Follower, course_of


class EarlyStopping(Follower):
    """Ends a model's training after `patience` validations in a row without improvement.

    The model stays stopped in later calls of `train` and later launches, unless `patience` is raised.

    Args:
        metric: The validation's value to follow. NaN and infinity are no improvement.
        patience: How many validations without improvement end training.
        min_change: An improvement beats the last one by more than this.
        direction: Whether `"min"` or `"max"` is best. It may be left out for `loss` and `accuracy` only.
    """

    def __init__(
        self,
        metric: str = "loss",
        *,
        patience: int = 3,
        min_change: float = 0.0,
        direction: Direction | None = None,
    ) -> None:
        super().__init__(metric, direction)
        if isinstance(min_change, str) or not 0 <= min_change < math.inf:
            raise ValueError(f"min_change={min_change!r} is not the size of a change. Pass 0 or more.")
        self._patience = whole_number("patience", patience, 1)
        self._min_change = float(min_change)
        #: By model: what is `followed`, its `best` value, the `step` last seen and the validations `waited`.
        self._records: dict[str, dict[str, Any]] = {}

    def on_train_begin(self, context: Context) -> None:
        super().on_train_begin(context)
        name, followed = context.model.name, [self._metric, self._direction]
        # At step 0, a record can only be from another run that was given this callback.
        if context.step == 0 or self._records.get(name, {}).get("followed") != followed:
            self._records[name] = {"followed": followed, "best": None, "step": 0, "waited": 0}
        self._stop_if_due(context, logging.WARNING, "stays stopped until patience is raised")

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(record) for name, record in self._records.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._records = {name: dict(record) for name, record in state.items()}

    def _on_validation(self, context: Context, value: float) -> None:
        record = self._records[context.model.name]
        if course_of(context).validation != Validation.DUE:
            return
        if record.get("step") != context.step:  # a validation is repeated if an error follows it
            record["step"] = context.step
            if self._improves(value, record["best"]):
                record.update(best=value, waited=0)
            else:
                record["waited"] += 1
        self._stop_if_due(context, logging.INFO, "stops early")

    def _improves(self, value: float, best: float | None) -> bool:
        return math.isfinite(value) and (
            best is None or self._cost(value) < self._cost(best) - self._min_change
        )

    def _stop_if_due(self, context: Context, level: int, outcome: str) -> None:
        record = self._records[context.model.name]
        if record["waited"] < self._patience:
            return
        context.stop()
        run_of(context).settings.team.log(
            level,
            "%r %s: up to epoch %d, step %d, %d validations have not improved on its best %r, %s.",
            *(context.model.name, outcome, context.epoch, context.step),
            *(record["waited"], self._metric, record["best"]),
        )
