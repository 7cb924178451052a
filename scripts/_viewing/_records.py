"""What a run folder's files hold. Missing values become None; a value of the wrong kind raises TypeError."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from .._terminal import printable

#: The name of a model that the user did not name.
UNNAMED = "model"
STATES = ("running", "finished", "stopped", "failed")
_FORMAT = 1
_LONGEST_TEXT = 2000
#: Beyond this, the sums and differences that a chart needs would overflow.
_LARGEST = 1e290
_PLACE = ("mode", "model", "epoch", "step", "samples")

Figures = dict[str, float | None]
_T = TypeVar("_T")


class NewerFormat(Exception):
    """Not damage, so it is not skipped."""


@dataclass(frozen=True)
class Verdict:
    bottleneck: str | None
    advice: str | None


@dataclass(frozen=True)
class Status:
    """status.json."""

    state: str
    time: float
    started: float | None
    interval: float | None
    ranks: int | None
    device: str | None
    model: str
    epoch: int | None
    step: int | None
    steps_per_epoch: int | None
    limits: Figures
    verdict: Verdict
    error: list[str]


@dataclass(frozen=True)
class Result:
    """A line of metrics.jsonl, without the values that are lists."""

    mode: str
    model: str
    step: int
    values: Figures


@dataclass(frozen=True)
class Interval:
    """A line of stages.jsonl."""

    time: float
    rank: int
    mode: str
    model: str
    step: int | None
    seconds: float
    stages: dict[str, Figures]
    waits: Figures
    store: Figures
    values: Figures
    verdict: Verdict
    straggler: int | None


@dataclass(frozen=True)
class Match:
    """A line of tournament.jsonl."""

    adopted: bool


def status(record: dict[str, Any]) -> Status:
    if (version := _required(record, "format", _count)) > _FORMAT:
        raise NewerFormat(version)
    if record.get("state") not in STATES:
        raise _unexpected(record.get("state"), "a state")
    if not isinstance(error := record.get("error") or "", str):
        raise _unexpected(error, "text")
    return Status(
        state=record["state"],
        time=_required(record, "time", _number),
        started=_number(record.get("started")),
        interval=_number(record.get("interval")),
        ranks=_count(record.get("ranks")),
        device=_text(record.get("device")),
        model=_text(record.get("model")) or UNNAMED,
        epoch=_count(record.get("epoch")),
        step=_count(record.get("step")),
        steps_per_epoch=_count(record.get("steps_per_epoch")),
        limits=_figures(record.get("limits"), "epochs", "batches", "seconds"),
        verdict=_verdict(_object(record.get("verdict"))),
        error=[printable(line) for line in error[:_LONGEST_TEXT].splitlines() if line.strip()],
    )


def result(record: dict[str, Any]) -> Result:
    return Result(
        mode=_required(record, "mode", _text),
        model=_text(record.get("model")) or UNNAMED,
        step=_required(record, "step", _count),
        values=_values(record),
    )


def interval(record: dict[str, Any]) -> Interval:
    stages = {_printable(name): _stage(row) for name, row in _object(record.get("stages")).items()}
    return Interval(
        time=_required(record, "time", _number),
        rank=_count(record.get("rank")) or 0,
        mode=_text(record.get("mode")) or "train",
        model=_text(record.get("model")) or UNNAMED,
        step=_count(record.get("step")),
        seconds=max([0.0, *(row["seconds"] or 0.0 for row in stages.values())]),
        stages=stages,
        waits=_figures(record.get("waits"), "data", "ranks", "checkpoints"),
        store=_figures(record.get("store"), "hit_rate", "memory", "bytes_exchanged"),
        values=_values(_object(record.get("values"))),
        verdict=_verdict(record),
        straggler=_count(record.get("straggler")),
    )


def match(record: dict[str, Any]) -> Match:
    if not isinstance(record.get("adopted"), bool):
        raise _unexpected(record.get("adopted"), "true or false")
    return Match(record["adopted"])


def best_trainer(standings: dict[str, Any]) -> int | None:
    return _count(standings.get("best"))


def _stage(row: object) -> Figures:
    rates = _figures(row, "workers", "seconds", "samples_per_second", "bytes_per_second")
    shares = _figures(row, "busy", "starved", "blocked", "queue_fill")
    return rates | shares | _figures(_object(row).get("latency"), "p50", "p99")


def _verdict(record: dict[str, Any]) -> Verdict:
    return Verdict(_text(record.get("bottleneck")), _text(record.get("advice")))


def _values(record: dict[str, Any]) -> Figures:
    return {
        _printable(name): _number(value)
        for name, value in record.items()
        if name not in _PLACE and not isinstance(value, list)
    }


def _figures(value: object, *names: str) -> Figures:
    record = _object(value)
    return {name: _number(record.get(name)) for name in names}


def _object(value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise _unexpected(value, "an object")
    return value or {}


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if type(value) not in (float, int):
        raise _unexpected(value, "a number")
    return float(value) if -_LARGEST < value < _LARGEST else None


def _count(value: object) -> int | None:
    if (number := _number(value)) is None:
        return None
    if not number.is_integer() or not 0 <= number < 2**63:
        raise _unexpected(value, "a count")
    return int(number)


def _text(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise _unexpected(value, "text")
    return _printable(value)


def _printable(whole: str) -> str:
    text = whole if len(whole) <= _LONGEST_TEXT else whole[:_LONGEST_TEXT] + "..."
    return text if text.isprintable() else printable(text)


def _required(record: dict[str, Any], key: str, convert: Callable[[object], _T | None]) -> _T:
    if (value := convert(record.get(key))) is None:
        raise TypeError(f"it has no {key}")
    return value


def _unexpected(value: object, wanted: str) -> TypeError:
    return TypeError(f"{reprlib.repr(value)} is not {wanted}")
