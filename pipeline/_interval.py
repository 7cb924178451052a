"""An interval's figures, as a log keeps them, and how several intervals add up.

These classes are the schema of stages.jsonl, so a key is never renamed or dropped. `Statistics.as_dict`
fills them, and a reader checks a line against their annotations. A figure that is not known is None.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

#: The figures that are amounts. The others are rates, shares and levels.
_AMOUNTS = ("samples", "seconds", "bytes_exchanged")
#: The weight of an interval that has no length or no samples, which so counts only where no other does.
_SLIGHT = 1e-9


class Latency(TypedDict):
    p50: float | None
    p90: float | None
    p99: float | None


class StageFigures(TypedDict):
    """Each is the attribute of `StageStatistics` with that name."""

    workers: float | None
    samples: float | None
    seconds: float | None
    samples_per_second: float | None
    bytes_per_second: float | None
    busy: float | None
    starved: float | None
    blocked: float | None
    queue_fill: float | None
    cores: float | None
    latency: Latency


class WaitFigures(TypedDict):
    data: float | None
    ranks: float | None
    checkpoints: float | None
    #: Lines of version 0.1 lack it.
    callbacks: float | None


class StoreFigures(TypedDict):
    hit_rate: float | None
    memory: float | None
    bytes_exchanged: float | None


@dataclass(frozen=True, kw_only=True)
class Interval:
    """One rank's figures over a stretch of time. Its attributes are the keys of a line of stages.jsonl.

    Make one with `Interval(**json.loads(line))`, or `Interval(time=..., **statistics.as_dict())`.
    """

    #: Its end, in Unix time.
    time: float
    rank: int = 0
    mode: str = "train"
    model: str = "model"
    step: int | None = None
    stages: dict[str, StageFigures]
    waits: WaitFigures
    store: StoreFigures | None = None
    chunk_decodes: float | None = None
    bottleneck: str | None = None
    gain: float | None = None
    advice: str | None = None
    #: The means of the loss and the other values, over all ranks.
    values: dict[str, float | None] = field(default_factory=dict)
    straggler: int | None = None

    @property
    def seconds(self) -> float:
        return max([0.0, *(stage["seconds"] or 0.0 for stage in self.stages.values())])

    @staticmethod
    def total(intervals: Sequence["Interval"]) -> "Interval":
        """One interval for several, given in order of time, with the time, step and rank of the last.

        Amounts add up, `values` are means over samples, and the other figures are means over time. So over
        several ranks, rates are per rank. The verdict and the straggler are those that held for the longest.
        """
        if not intervals:
            raise ValueError("No intervals were given, so they have no total. Pass at least one.")
        if len(intervals) == 1:
            return intervals[0]
        seconds = [each.seconds for each in intervals]
        samples = [x.stages["compute"]["samples"] if "compute" in x.stages else None for x in intervals]
        store = _combined([each.store for each in intervals], seconds)
        # The memory is a level, so only each rank's latest counts.
        if latest := {each.rank: each.store["memory"] for each in intervals if each.store}:
            store["memory"] = _mean((memory, 1.0) for memory in latest.values())
        judged = _prevailing(intervals, lambda each: each.bottleneck)
        return replace(
            intervals[-1],
            stages={
                name: _combined([each.stages.get(name) for each in intervals], seconds)
                for name in _keys(each.stages for each in intervals)
            },
            waits=_combined([each.waits for each in intervals], seconds),
            store=store or None,
            chunk_decodes=_mean((each.chunk_decodes, each.seconds) for each in intervals),
            bottleneck=judged.bottleneck,
            gain=judged.gain,
            advice=judged.advice,
            values=_combined([each.values for each in intervals], samples, amounts=()),
            straggler=_prevailing(intervals, lambda each: each.straggler).straggler,
        )


def _keys(parts: Iterable[Mapping[str, Any] | None]) -> Iterable[str]:
    return dict.fromkeys(key for part in parts for key in part or ())


def _combined(
    parts: Sequence[Mapping[str, Any] | None],
    weights: Sequence[float | None],
    amounts: Sequence[str] = _AMOUNTS,
) -> Any:
    """Each figure's sum, or its weighted mean, over the parts that know it."""
    combined = {}
    for key in _keys(parts):
        figures = [part.get(key) if part else None for part in parts]
        if key in amounts:
            known = [figure for figure in figures if figure is not None]
            combined[key] = sum(known) if known else None
        elif any(isinstance(figure, dict) for figure in figures):
            combined[key] = _combined(figures, weights)
        else:
            combined[key] = _mean(zip(figures, weights, strict=True))
    return combined


def _mean(weighted: Iterable[tuple[float | None, float | None]]) -> float | None:
    known = [(figure, max(weight or 0.0, _SLIGHT)) for figure, weight in weighted if figure is not None]
    total = sum(weight for _, weight in known)
    return sum(figure * (weight / total) for figure, weight in known) if known else None


def _prevailing(intervals: Sequence[Interval], finding: Callable[[Interval], Hashable]) -> Interval:
    """The longest of the intervals with the finding that held for the longest."""
    alike = defaultdict(list)
    for each in intervals:
        alike[finding(each)].append(each)
    longest = max(alike.values(), key=lambda group: sum(each.seconds for each in group))
    return max(longest, key=lambda each: each.seconds)
