"""metrics.jsonl and stages.jsonl: strict JSON, one whole object per line."""

import json
import logging
import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from ..store._checkpoints._disk import explained
from ..store._checkpoints._format import sync_folder
from ._context import Context
from ._course import Course

logger = logging.getLogger("headrace.trainer")

#: Lines of the model with this name, the default, do not name their model.
_UNNAMED = "model"


class JsonLines:
    """A file of JSON lines that stays readable when its writer is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[bytes]:
        """The whole lines."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        return [line for line in lines if line.endswith(b"\n")]

    def append(self, line: bytes, *, durable: bool = False) -> None:
        with self._explained():
            with self.path.open("a+b", buffering=0) as file:
                end = file.tell()
                if end and os.pread(file.fileno(), 1, end - 1) != b"\n":
                    end = file.truncate(sum(map(len, self.read())))
                try:
                    while line:
                        line = line[file.write(line) :]
                except OSError:
                    with suppress(OSError):  # a full disk takes the start of a line
                        file.truncate(end)
                    raise
                if durable:
                    os.fsync(file.fileno())
            if durable:
                sync_folder(self.path.parent)  # for the name, which a killed launch may have made

    def replace(self, lines: list[bytes]) -> None:
        draft = self.path.with_name(f".{self.path.name}.partial")
        with self._explained():
            try:
                with draft.open("wb") as file:
                    file.writelines(lines)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:
                with suppress(OSError):
                    draft.unlink()
                raise
            draft.replace(self.path)
            sync_folder(self.path.parent)

    def _explained(self) -> AbstractContextManager[None]:
        return explained(f"writing {self.path}", "Its earlier lines and the checkpoints are intact.")


class MetricsLog:
    """One line per finished epoch or evaluation, kept in step with the checkpoints.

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


def encode(record: Mapping[str, Any]) -> bytes:
    return json.dumps(_finite(record), allow_nan=False).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
