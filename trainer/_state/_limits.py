"""When a call of `train` has done enough."""

import math
import time

from .._checks import check_count, check_seconds
from ._context import Context
from ._course import Course, Phase


class Limits:
    """Totals of epochs and optimizer steps, and seconds from now. The first one reached ends training."""

    def __init__(self, epochs: int | None, batches: int | None, seconds: float | None) -> None:
        for name, count in (("epochs", epochs), ("batches", batches)):
            if count is not None:
                check_count(name, count, least=0)
        if seconds is not None:
            check_seconds(seconds)
        #: What all ranks must have been given. Each may have its own seconds.
        self.common = {
            "epochs": epochs,
            "batches": batches,
            "whether seconds are limited": seconds is not None,
        }
        #: For JSON.
        self.numbers = {
            "epochs": None if epochs is None else int(epochs),
            "batches": None if batches is None else int(batches),
            "seconds": None if seconds is None else float(seconds),
        }
        given = (("epochs", epochs), ("batches", batches), ("seconds", seconds))
        #: As the script wrote them.
        self.arguments = [f"{name}={value}" for name, value in given if value is not None]
        self._epochs = math.inf if epochs is None else epochs
        self._steps = math.inf if batches is None else batches
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds

    def reached(self, context: Context) -> bool:
        return self.counted_out(context) or time.monotonic() >= self._deadline

    def counted_out(self, context: Context) -> bool:
        return context.step >= self._steps or context.epoch >= self._epochs

    def passed(self, course: Course) -> bool:
        """Whether another call has already trained beyond these totals."""
        epochs_begun = course.context.epoch + (course.phase in (Phase.BATCHES, Phase.COUNT))
        return course.context.step > self._steps or epochs_begun > self._epochs
