"""What the built-in callbacks share: following a metric through the validations, and naming folders."""

from typing import Literal
from urllib.parse import quote

from .._resuming._run_state import run_of
from .._state._callback import Callback
from .._state._context import Context
from .._state._course import Course

Direction = Literal["min", "max"]

#: Only these names leave no doubt. Words within a name do: `accuracy_drop`, `loss_margin`.
_OBVIOUS: dict[str, Direction] = {"loss": "min", "accuracy": "max"}


class Follower(Callback):
    """Gives `_on_validation` the metric of each of training's validations, which is the same on all ranks."""

    def __init__(self, metric: str, direction: Direction | None) -> None:
        if not (isinstance(metric, str) and metric):
            raise TypeError(f"metric={metric!r} is not a name. Pass one that step returns, such as 'loss'.")
        if direction is None and metric not in _OBVIOUS:
            raise ValueError(
                f"{type(self).__name__} cannot tell whether a lower or a higher {metric!r} is better. "
                "Pass direction='min' or direction='max'."
            )
        if direction not in (None, "min", "max"):
            raise ValueError(f"direction={direction!r} is unknown. Pass 'min' or 'max'.")
        self._metric = metric
        self._direction = direction or _OBVIOUS[metric]

    def on_train_begin(self, context: Context) -> None:
        if "validation" not in run_of(context).settings.loaders:
            raise ValueError(
                f"{type(self).__name__} follows the validation's {self._metric!r}, but the trainer has no "
                "'validation' loader. Add one to its loaders."
            )

    def on_evaluate_end(self, context: Context) -> None:
        # The script's own calls of `evaluate` do not count: they may see other weights, or part of the data.
        course = course_of(context)
        if context.mode == "validation" and course.is_validating:
            self._on_validation(context, self._value(context))

    def _on_validation(self, context: Context, value: float) -> None:
        raise NotImplementedError

    def _cost(self, value: float) -> float:
        """Lower is better."""
        return value if self._direction == "min" else -value

    def _value(self, context: Context) -> float:
        metrics = context.metrics
        numbers = [name for name, x in metrics.items() if isinstance(x, int | float) and name != "samples"]
        if self._metric not in numbers:
            raise ValueError(
                f"{type(self).__name__} follows {self._metric!r}, but the validation of "
                f"{context.model.name!r} gave no single number of that name, only {numbers}. Pass one of "
                "those, or return it from step in eval mode too."
            )
        return float(metrics[self._metric])


def course_of(context: Context) -> Course:
    course = run_of(context).course_of(context.model)
    assert course is not None
    return course


def folder_name(name: str) -> str:
    """One part of a path, which no other name shares, whatever slashes and dots the name has."""
    quoted = quote(name, safe="")
    return quoted.replace(".", "%2E") if quoted.startswith(".") else quoted
