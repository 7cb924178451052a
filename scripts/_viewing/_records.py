"""What a run folder's files hold. Missing values become None; a value of the wrong kind raises TypeError."""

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
    if (version := _required(_count(record.get("format")))) > _FORMAT:
        raise NewerFormat(version)
    if record.get("state") not in STATES:
        raise TypeError
    error = record.get("error") or ""
    return Status(
        state=record["state"],
        time=_required(_number(record.get("time"))),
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
        error=[printable(line) for line in str.splitlines(error[:_LONGEST_TEXT]) if line.strip()],
    )


def result(record: dict[str, Any]) -> Result:
    return Result(
        mode=_required(_text(record.get("mode"))),
        model=_text(record.get("model")) or UNNAMED,
        step=_required(_count(record.get("step"))),
        values=_values(record),
    )


def interval(record: dict[str, Any]) -> Interval:
    stages = {_required(_text(name)): _stage(row) for name, row in _object(record.get("stages")).items()}
    return Interval(
        time=_required(_number(record.get("time"))),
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
        raise TypeError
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
        _required(_text(name)): _number(value)
        for name, value in record.items()
        if name not in _PLACE and not isinstance(value, list)
    }


def _figures(value: object, *names: str) -> Figures:
    record = _object(value)
    return {name: _number(record.get(name)) for name in names}


def _object(value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise TypeError
    return value or {}


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if type(value) not in (float, int):
        raise TypeError
    return float(value) if -_LARGEST < value < _LARGEST else None


def _count(value: object) -> int | None:
    if (number := _number(value)) is None:
        return None
    if not number.is_integer() or not 0 <= number < 2**63:
        raise TypeError
    return int(number)


def _text(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError
    text = value if len(value) <= _LONGEST_TEXT else value[:_LONGEST_TEXT] + "..."
    return text if text.isprintable() else printable(text)


def _required(value: _T | None) -> _T:
    if value is None:
        raise TypeError
    return value
