"""Runs a workload's contenders in turns, and compares them."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from statistics import median

from ._process import Process
from ._results import Comparison, Result, describe
from ._workload import Facts, Source, load

_TUNING_ROUNDS = 5


def contest(name: str, source: Source, rounds: int, seconds: float) -> Comparison:
    workload = load(name)
    workload.set_up(source)
    with ExitStack() as stack:
        chosen: list[Process] = []
        for contender in workload.contenders:
            _note(f"{name}: warming up {contender.name}")
            candidates = [
                stack.enter_context(Process(name, contender.name, setting, source, seconds * workload.turn))
                for setting in contender.settings
            ]
            chosen.append(_fastest(candidates))
            check_same_work(contender.name, chosen[-1].facts, chosen[0].facts, workload.tolerances)
        _note(f"{name}: timing {rounds} rounds")
        speeds = _take_turns(chosen, rounds)
        peaks = {process: process.peak_memory() for process in chosen}
    results = [
        Result(contender.name, process.setting, contender.target, own, 10_000 * process.cpu, peaks[process])
        for contender, process, own in zip(workload.contenders, chosen, speeds, strict=True)
    ]
    return Comparison(workload.title, results)


def check_same_work(name: str, facts: Facts, expected: Facts, tolerances: Mapping[str, float]) -> None:
    for fact, value in expected.items():
        if not abs(facts[fact] - value) <= tolerances.get(fact, 0):
            raise ValueError(
                f"{name} does other work than Headrace, so their speeds cannot be compared: "
                f"its {fact} is {facts[fact]:g}, not {value:g}"
            )


def _fastest(candidates: Sequence[Process]) -> Process:
    """Close all but the fastest."""
    if len(candidates) == 1:
        return candidates[0]
    speeds = dict(zip(candidates, map(median, _take_turns(candidates, _TUNING_ROUNDS)), strict=True))
    best = max(candidates, key=speeds.__getitem__)
    for candidate, speed in speeds.items():
        _note(f"  {describe(candidate.setting)}: {speed:,.0f} samples/s")
        if candidate is not best:
            candidate.close()
    return best


def _take_turns(processes: Sequence[Process], rounds: int) -> list[list[float]]:
    speeds: dict[Process, list[float]] = {process: [] for process in processes}
    for number in range(rounds):
        for process in reversed(processes) if number % 2 else processes:
            speeds[process].append(process.turn())
    return list(speeds.values())


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
