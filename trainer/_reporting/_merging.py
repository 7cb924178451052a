"""Making one line of stages.jsonl out of several of the same rank, model and mode."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

Line = Mapping[str, Any]

_VERDICT = ("bottleneck", "gain", "advice", "straggler")


def seconds_of(line: Line) -> float:
    return float(line["stages"]["compute"]["seconds"])


def merge(lines: Sequence[Line]) -> dict[str, Any]:
    """Counts add up, and rates and shares are means over time. The time and the step are the last line's."""
    seconds = [seconds_of(line) for line in lines]
    samples = [line["stages"]["compute"]["samples"] for line in lines]
    names = dict.fromkeys(name for line in lines for name in line["stages"])
    return {
        **lines[-1],
        "stages": {
            name: _stage([line["stages"][name] for line in lines if name in line["stages"]]) for name in names
        },
        "waits": _means([line.get("waits") for line in lines], seconds),
        "store": _store([line.get("store") for line in lines], samples),
        **_verdict(lines, seconds),
        "values": _means([line.get("values") for line in lines], samples),
    }


def _stage(parts: Sequence[Line]) -> dict[str, Any]:
    seconds, samples = [part["seconds"] for part in parts], [part["samples"] for part in parts]
    return {
        **_means([{key: x for key, x in part.items() if key != "latency"} for part in parts], seconds),
        "workers": parts[-1]["workers"],
        "samples": sum(samples),
        "seconds": sum(seconds),
        "latency": _means([part.get("latency") for part in parts], samples) or None,
    }


def _store(parts: Sequence[Line | None], samples: Sequence[float]) -> dict[str, Any] | None:
    if not (present := [part for part in parts if part]):
        return None
    return {
        **present[-1],
        "hit_rate": _means(parts, samples).get("hit_rate"),
        "bytes_exchanged": sum(part["bytes_exchanged"] for part in present),
    }


def _verdict(lines: Sequence[Line], seconds: Sequence[float]) -> dict[str, Any]:
    """The verdict that held for the longest, in the words of its longest line."""
    alike = defaultdict(list)
    for line, length in zip(lines, seconds, strict=True):
        alike[line.get("bottleneck"), line.get("straggler")].append((length, line))
    longest = max(alike.values(), key=lambda group: sum(length for length, _ in group))
    _, line = max(longest, key=lambda each: each[0])
    return {key: line.get(key) for key in _VERDICT}


def _means(parts: Sequence[Line | None], weights: Sequence[float]) -> dict[str, float | None]:
    """Each key's weighted mean over the parts that give it a number."""
    totals: defaultdict[str, float] = defaultdict(float)
    summed: defaultdict[str, float] = defaultdict(float)
    for part, weight in zip(parts, weights, strict=True):
        for key, value in (part or {}).items():
            known = isinstance(value, int | float)
            totals[key] += value * weight if known else 0.0
            summed[key] += weight if known else 0.0
    return {key: total / summed[key] if summed[key] else None for key, total in totals.items()}
