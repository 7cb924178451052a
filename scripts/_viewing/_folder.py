"""Reading a run folder while a job appends to its files and replaces them."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from headrace.pipeline import Interval

from .._terminal import printable
from . import _records
from ._records import Result, Status

_T = TypeVar("_T")

_LOGS = ("status.json", "metrics.jsonl", "stages.jsonl")
#: A glance reads about this much from the end of each log, so its time does not grow with the run.
_GLANCE = 2**18
_BYTES_PER_RANK = 3000
_MOST_BYTES = 2**26
_DAMAGE = (ValueError, TypeError, RecursionError)


@dataclass(frozen=True)
class Trainer:
    """One trainer's logs. `number` is None unless the job has several."""

    number: int | None
    status: Status | None
    results: list[Result]
    intervals: list[Interval]
    #: For each round of a tournament, whether it took over its partner's model.
    adoptions: list[bool]

    @property
    def empty(self) -> bool:
        return not (self.status or self.results or self.intervals)


@dataclass(frozen=True)
class Run:
    """`shown` is the trainer whose stages and ranks were read; `notes` tell of what could not be read."""

    name: str
    trainers: list[Trainer]
    shown: Trainer
    best: int | None
    notes: list[str]


def read_run(folder: Path, trainer: int | None = None, *, glance: bool = False) -> Run:
    """Everything in the folder's logs or, at a glance, their latest lines."""
    folders = _trainer_folders(folder)
    if trainer is not None and trainer not in folders:
        there = "a single trainer" if None in folders else f"{len(folders)} trainers, numbered from 0"
        raise ValueError(f"{folder} has no trainer {trainer}: it holds {there}. Leave out --trainer.")
    reader = _Reader(folder, glance)
    statuses = {
        number: reader.whole(path / "status.json", _records.status) for number, path in folders.items()
    }
    best = reader.whole(folder / "standings.json", _records.best_trainer)
    failed = [number for number, status in statuses.items() if status and status.state == "failed"]
    shown = next(n for n in (trainer, *failed, best, *folders) if n in folders)
    size = _GLANCE if glance else _MOST_BYTES
    share = max(size // len(folders), 2**12)
    trainers = {}
    for number, path in folders.items():
        status, intervals = statuses[number], []
        if number == shown:
            intervals = reader.intervals(path, size)
            for_all_ranks = min(_BYTES_PER_RANK * ((status and status.ranks) or 1), _MOST_BYTES)
            if for_all_ranks > size and len({line.rank for line in intervals}) == len(intervals):
                intervals = reader.intervals(path, for_all_ranks)  # not even one interval fitted
        results = reader.lines(path / "metrics.jsonl", _records.result, size if number == shown else share)
        adoptions = reader.lines(path / "tournament.jsonl", _records.adopted, share)
        trainers[number] = Trainer(number, status, results, intervals, adoptions)
    name = printable(folder.resolve().name)
    return Run(name, list(trainers.values()), trainers[shown], best, list(dict.fromkeys(reader.notes)))


def runs_nearby(folder: Path) -> str:
    """A hint for someone who named the folder above a run's, or its checkpoints; or nothing."""
    runs = sorted({path.parent for name in _LOGS for path in folder.glob(f"*/{name}")})
    runs = runs or [path.parent for path in (folder, folder.parent) if path.name == "checkpoints"]
    return printable(f" Did you mean {runs[-1]}?") if runs else ""


def _trainer_folders(folder: Path) -> dict[int | None, Path]:
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist. Name the folder that the job has as its run_dir.")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Name the run folder, such as {folder.parent}.")
    named = (
        re.fullmatch(r"trainer-(0|[1-9][0-9]*)", path.name) for path in folder.iterdir() if path.is_dir()
    )
    numbers = sorted(int(found[1]) for found in named if found)
    return {number: folder / f"trainer-{number}" for number in numbers} or {None: folder}


class _Reader:
    def __init__(self, folder: Path, glance: bool) -> None:
        self._folder = folder
        self._glance = glance
        self.notes: list[str] = []

    def whole(self, path: Path, convert: Callable[[dict[str, Any]], _T]) -> _T | None:
        if (tail := self._tail(path, _MOST_BYTES)) is None:
            return None
        try:
            return convert(_parse(tail[0]))
        except _records.NewerFormat as version:
            raise ValueError(
                f"{path} has format {version}, which this version could misread. Upgrade Headrace."
            ) from None
        except _DAMAGE as error:
            self._note(path, f"is left out: {_cause(error)}.")
            return None

    def intervals(self, folder: Path, size: int) -> list[Interval]:
        """The last lines of stages.jsonl, after those that it has handed on to stages.1.jsonl."""
        latest, older = folder / "stages.jsonl", folder / "stages.1.jsonl"
        intervals = self.lines(latest, _records.interval, size)
        with suppress(OSError):
            size -= latest.stat().st_size
        if size > 0 and (before := self.lines(older, _records.interval, size)):
            # If the log was rotated just now, these are the same lines again.
            intervals = [x for x in before if not intervals or x.time < intervals[0].time] + intervals
            if not self._glance and (step := intervals[0].step) is not None:
                self._note(latest, f"is rotated: the intervals that are shown begin at step {step:,}.")
        return intervals

    def lines(self, path: Path, convert: Callable[[dict[str, Any]], _T], size: int) -> list[_T]:
        data, start = self._tail(path, size) or (b"", 0)
        lines = data.splitlines(keepends=True)[1 if start else 0 :]
        if start and not self._glance:
            self._note(path, f"is long: only its last {size / 1e6:.1f} MB are shown.")
        records, damaged, cause = [], [], ""
        for number, line in enumerate(lines, 1):
            try:
                records.append(convert(_parse(line)))
            except _DAMAGE as error:
                being_written = line.startswith(b"{") and not line.endswith((b"\n", b"\r"))
                if line.strip() and not being_written:
                    cause = cause or _cause(error)
                    damaged.append(number)
        if damaged:
            first = f"{len(lines) - damaged[0] + 1:,} from the end" if start else f"{damaged[0]:,}"
            more = f" and {len(damaged) - 1:,} more are" if damaged[1:] else " is"
            self._note(path, f"line {first}{more} left out: {cause}.")
        return records

    def _tail(self, path: Path, size: int) -> tuple[bytes, int] | None:
        """The file's last bytes, and where they start."""
        try:
            if path.is_fifo():  # opening it would wait for ever
                raise OSError(0, "it is a pipe")
            with path.open("rb") as file:
                start = max(0, file.seek(0, os.SEEK_END) - size)
                file.seek(start)
                return file.read(size), start
        except FileNotFoundError:
            return None
        except OSError as error:  # also a stale handle, when a file on a network file system is replaced
            self._note(path, f"cannot be read: {error.strerror}.")
            return None

    def _note(self, path: Path, text: str) -> None:
        self.notes.append(f"{path.relative_to(self._folder)} {text}")


def _parse(data: bytes) -> dict[str, Any]:
    record = json.loads(data.decode("utf-8-sig"))
    if not isinstance(record, dict):
        raise TypeError("it is not a JSON object")
    return record


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, TypeError) else "it is not valid JSON in UTF-8"
