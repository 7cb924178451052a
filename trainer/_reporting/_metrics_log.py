"""metrics.jsonl, kept in step with the checkpoints."""

import json
import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._state._context import Context
from .._state._course import Course
from ._json_lines import JsonLines, encode

logger = logging.getLogger("headrace.trainer")

#: Lines of the model with this name, the default, do not name their model.
_UNNAMED = "model"


class MetricsLog:
    """One line per finished epoch or evaluation.

    A line is on disk before the checkpoint that counts its epoch, so none goes missing. Lines that are ahead
    of the checkpoint go when training resumes, so none is doubled.
    """

    def __init__(self, path: Path) -> None:
        self._file = JsonLines(path)
        self._inherited: set[bytes] | None = None

    def write(self, context: Context) -> None:
        if self._inherited is None:
            self._inherited = set(self._file.read())
        model = {} if context.model.name == _UNNAMED else {"model": context.model.name}
        place = {"mode": context.mode, **model, "epoch": context.epoch, "step": context.step}
        line, start = encode({**place, **context.metrics}), encode(place).removesuffix(b"}\n")
        # A finished script that is run again repeats its evaluations, perhaps on another number of ranks.
        if not any(each.startswith(start) and _repeats(line, each) for each in self._inherited):
            self._file.append(line, durable=True)

    def rewind(self, course: Course) -> None:
        """Drop the lines that training from this place will write again."""
        lines = self._file.read()
        kept = [line for number, line in enumerate(lines, 1) if not self._is_ahead(line, number, course)]
        if kept != lines:
            if course.context.step == 0:
                logger.warning(
                    "No checkpoint holds the training of %r that %s tells of, so it starts again from step "
                    "0, and those lines are dropped.",
                    course.model.name,
                    self._file.path,
                )
            self._file.replace(kept)
            self._inherited = None

    def _is_ahead(self, line: bytes, number: int, course: Course) -> bool:
        if line.isspace():
            return False
        try:
            record = json.loads(line)
            return record.get("model", _UNNAMED) == course.model.name and course.is_behind(record)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError(
                f"Line {number} of {self._file.path} is not a line of metrics, so the log cannot be matched "
                "to the checkpoint. Remove that line, or choose another run folder."
            ) from None


def _repeats(line: bytes, earlier: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return _equal_up_to_rounding(json.loads(line), json.loads(earlier))
    return False


def _equal_up_to_rounding(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal_up_to_rounding(one[x], other[x]) for x in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_equal_up_to_rounding, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-5)
    return bool(one == other)
