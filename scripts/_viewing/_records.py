"""What a run folder's files hold. They are checked against the annotations of the class that stands for them.

A missing value becomes its default, or None. A value of the wrong kind raises TypeError.
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any, TypedDict, TypeVar, get_args, get_origin, get_type_hints

from headrace.pipeline import Interval

from .._terminal import printable

#: The name of a model that the user did not name.
UNNAMED = Interval.model
_STATES = ("running", "finished", "stopped", "failed")
_FORMAT = 1
_LONGEST_TEXT = 2000
#: Beyond this, the sums and differences that a chart needs would overflow.
_LARGEST = 1e290
_PLACE = ("mode", "model", "epoch", "step", "samples")

_T = TypeVar("_T")
_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


class NewerFormat(Exception):
    """Not damage, so it is not skipped."""


class Limits(TypedDict):
    epochs: float | None
    batches: float | None
    seconds: float | None


class Verdict(TypedDict):
    mode: str | None
    advice: str | None
    during: str | None
    seconds: dict[str, float | None]


@dataclass(frozen=True, kw_only=True)
class Status:
    """status.json."""

    format: int
    state: str
    time: float
    started: float | None
    interval: float | None
    ranks: int | None
    device: str | None
    model: str = UNNAMED
    epoch: int | None
    step: int | None
    steps_per_epoch: int | None
    limits: Limits
    verdict: Verdict
    later_verdict: Verdict
    #: Its lines.
    error: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Result:
    """A line of metrics.jsonl, without the values that are lists."""

    mode: str
    model: str = UNNAMED
    step: int
    values: dict[str, float | None]


def status(record: dict[str, Any]) -> Status:
    if (version := _checked(int, record.get("format")) or 0) > _FORMAT:
        raise NewerFormat(version)
    if (found := _record(Status, record)).state not in _STATES:
        raise _unexpected(found.state, "a state")
    return found


def result(record: dict[str, Any]) -> Result:
    values = {name: x for name, x in record.items() if name not in _PLACE and not isinstance(x, list)}
    return _record(Result, record | {"values": values})


def interval(record: dict[str, Any]) -> Interval:
    return _record(Interval, record)


def adopted(match: dict[str, Any]) -> bool:
    """Of a line of tournament.jsonl."""
    if not isinstance(outcome := match.get("adopted"), bool):
        raise _unexpected(outcome, "true or false")
    return outcome


def best_trainer(standings: dict[str, Any]) -> int | None:
    return None if standings.get("best") is None else _count(standings["best"])


def _record(kind: type[_T], record: dict[str, Any]) -> _T:
    given = {}
    for name, annotation in _annotations(kind).items():
        if (value := _checked(annotation, record.get(name))) is not None or isinstance(annotation, UnionType):
            given[name] = value
        elif not hasattr(kind, name):  # which would be its default
            raise TypeError(f"it has no {name}")
    return kind(**given)


def _checked(annotation: Any, value: Any) -> Any:
    if isinstance(annotation, UnionType):  # with None
        return None if value is None else _checked(annotation.__args__[0], value)
    if annotation in _PLAIN:
        return None if value is None else _PLAIN[annotation](value)
    if value is not None and not isinstance(value, dict):
        raise _unexpected(value, "an object")
    if get_origin(annotation) is dict:
        return {_text(name): _checked(get_args(annotation)[1], x) for name, x in (value or {}).items()}
    return _record(annotation, value or {})


def _number(value: Any) -> float | None:
    if type(value) not in (float, int):
        raise _unexpected(value, "a number")
    return float(value) if -_LARGEST < value < _LARGEST else None


def _count(value: object) -> int | None:
    if (number := _number(value)) is None:
        return None
    if not number.is_integer() or not 0 <= number < 2**63:
        raise _unexpected(value, "a count")
    return int(number)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise _unexpected(value, "text")
    text = value if len(value) <= _LONGEST_TEXT else value[:_LONGEST_TEXT] + "..."
    return text if text.isprintable() else printable(text)


def _lines(value: object) -> tuple[str, ...]:
    if not isinstance(value, str):
        raise _unexpected(value, "text")
    return tuple(printable(line) for line in value[:_LONGEST_TEXT].splitlines() if line.strip())


_PLAIN: dict[object, Callable[[object], object]] = {
    float: _number,
    int: _count,
    str: _text,
    tuple[str, ...]: _lines,
}


def _unexpected(value: object, wanted: str) -> TypeError:
    return TypeError(f"{reprlib.repr(value)} is not {wanted}")
