"""metrics.jsonl, kept in step with the checkpoints."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._json_lines import JsonLines, encode
from ._watch import UNNAMED, Place

logger = logging.getLogger("headrace.trainer")


class MetricsLog:
    """One line per finished epoch or evaluation.

    A line is on disk before the checkpoint that counts its epoch, so none goes missing. Lines that are ahead
    of the checkpoint go when training resumes, so none is doubled.
    """

    def __init__(self, path: Path) -> None:
        self._file = JsonLines(path)
        self._inherited: set[bytes] | None = None

    def write(self, place: Place, metrics: Mapping[str, Any]) -> None:
        if self._inherited is None:
            self._inherited = set(self._file.read())
        model = {} if place.model == UNNAMED else {"model": place.model}
        head = {"mode": place.mode, **model, "epoch": place.epoch, "step": place.step}
        line, start = encode({**head, **metrics}), encode(head).removesuffix(b"}\n")
        # A finished script that is run again repeats its evaluations, perhaps on another number of ranks.
        if not any(each.startswith(start) and _repeats(line, each) for each in self._inherited):
            self._file.append(line, durable=True)

    def rewind(self, place: Place, is_ahead: Callable[[Any], bool]) -> None:
        """Drop the model's lines that training from this place will write again, which `is_ahead` knows."""

        def is_redone(record: Any) -> bool:
            return record.get("model", UNNAMED) == place.model and is_ahead(record)

        lines, kept = self._file.read(), []
        for number, line in enumerate(lines, 1):
            try:
                if line.isspace() or not is_redone(json.loads(line)):
                    kept.append(line)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise ValueError(
                    f"Line {number} of {self._file.path} is not a line of metrics, so the log cannot be "
                    "matched to the checkpoint. Remove that line, or choose another run folder."
                ) from None
        if kept != lines:
            if place.step == 0:  # the checkpoints may have been deleted, and the log be all that is left
                aside = JsonLines(self._file.path.with_suffix(".earlier.jsonl"))
                aside.replace(aside.read() + lines)
                logger.warning(
                    "No checkpoint holds the training of %r that %s tells of, so it starts again from step "
                    "0. The log is kept in %s.",
                    *(place.model, self._file.path, aside.path.name),
                )
            self._file.replace(kept)
            self._inherited = None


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
