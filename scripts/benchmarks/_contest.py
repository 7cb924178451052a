"""Runs a workload's contenders in turns, and compares them."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

import numpy as np

from ._process import Process
from ._workload import Facts, Setting, Source, load

_TUNING_ROUNDS = 7


def contest(name: str, source: Source, rounds: int, seconds: float) -> str:
    """Run one workload, and return its table."""
    workload = load(name)
    with ExitStack() as stack:
        chosen: list[Process] = []
        for contender in workload.contenders:
            _note(f"{name}: warming up {contender.name}")
            candidates = [
                stack.enter_context(Process(name, contender.name, setting, source, seconds))
                for setting in contender.settings
            ]
            chosen.append(_fastest(candidates))
            check_same_work(contender.name, chosen[-1].facts, chosen[0].facts, workload.tolerances)
        _note(f"{name}: timing {rounds} rounds")
        speeds = _take_turns(chosen, rounds)
    rows = zip(workload.contenders, chosen, speeds, strict=True)
    results = [Result(each.name, process.setting, each.target, own) for each, process, own in rows]
    return f"{workload.title}\n\n{table(results)}"


def check_same_work(name: str, facts: Facts, expected: Facts, tolerances: Mapping[str, float]) -> None:
    for fact, value in expected.items():
        if not abs(facts[fact] - value) <= tolerances.get(fact, 0):
            raise ValueError(
                f"{name} does other work than Headrace, so their speeds cannot be compared: "
                f"its {fact} is {facts[fact]:g}, not {value:g}"
            )


class Result(NamedTuple):
    name: str
    setting: Setting
    target: float | None
    #: Samples per second in each round.
    speeds: Sequence[float]


def table(results: Sequence[Result]) -> str:
    """Markdown. Ratios are taken within each round, so that slow drifts in the machine's speed cancel."""
    rows = [["Contender", "Setting", "Samples/s", "Headrace's ratio", "Middle half", "Target"]]
    for contender in results:
        ratios = [ours / theirs for ours, theirs in zip(results[0].speeds, contender.speeds, strict=True)]
        low, middle, high = np.percentile(ratios, [25, 50, 75])
        comparison = [f"{middle:.2f}", f"{low:.2f} to {high:.2f}", ""]
        if contender.target is not None:
            comparison[2] = f"{contender.target:g}, {'met' if middle >= contender.target else 'missed'}"
        if contender is results[0]:
            comparison = ["", "", ""]
        rows.append(
            [contender.name, _describe(contender.setting), f"{median(contender.speeds):,.0f}", *comparison]
        )
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _fastest(candidates: Sequence[Process]) -> Process:
    """Close all but the fastest."""
    if len(candidates) == 1:
        return candidates[0]
    speeds = dict(zip(candidates, map(median, _take_turns(candidates, _TUNING_ROUNDS)), strict=True))
    best = max(candidates, key=speeds.__getitem__)
    for candidate, speed in speeds.items():
        _note(f"  {_describe(candidate.setting)}: {speed:,.0f} samples/s")
        if candidate is not best:
            candidate.close()
    return best


def _take_turns(processes: Sequence[Process], rounds: int) -> list[list[float]]:
    speeds: dict[Process, list[float]] = {process: [] for process in processes}
    for number in range(rounds):
        for process in reversed(processes) if number % 2 else processes:
            speeds[process].append(process.turn())
    return list(speeds.values())


def _describe(setting: Setting) -> str:
    return ", ".join(f"{key}={value}" for key, value in setting.items())


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
