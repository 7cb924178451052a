"""Runs a workload's contenders in turns, and compares them."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from statistics import median

from ._process import Process
from ._results import Comparison, Result, describe
from ._workload import Contender, Facts, Setting, Source, load

_TUNING_ROUNDS = 5
#: Whole jobs are long, so they get this share of the rounds, and only the best settings are tried again.
_SHARE_OF_ROUNDS, _FINALISTS = 1 / 3, 3


def contest(name: str, source: Source, rounds: int, seconds: float) -> Comparison:
    workload = load(name)
    workload.set_up(source)
    seconds *= workload.turn
    if workload.whole_jobs:
        rounds, seconds = math.ceil(rounds * _SHARE_OF_ROUNDS), 0
    with ExitStack() as stack:
        chosen: list[Process] = []
        for contender in workload.contenders:
            _note(f"{name}: warming up {contender.name}")
            settings = [_best_setting(contender, source)] if workload.whole_jobs else contender.settings
            candidates = [
                stack.enter_context(Process(name, contender.name, setting, source, seconds))
                for setting in settings
            ]
            chosen.append(_fastest(candidates))
            check_same_work(contender.name, chosen[-1].facts, chosen[0].facts, workload.tolerances)
        _note(f"{name}: timing {rounds} rounds")
        speeds = _take_turns(chosen, rounds)
        peaks = {process: process.peak_memory(1 if workload.whole_jobs else 3) for process in chosen}
    results = [
        Result(contender.name, process.setting, contender.target, own, 10_000 * process.cpu, peaks[process])
        for contender, process, own in zip(workload.contenders, chosen, speeds, strict=True)
    ]
    title = f"{workload.title} ({rounds} rounds)" if workload.whole_jobs else workload.title
    return Comparison(title, results, memory_target=workload.memory_target)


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


def _best_setting(contender: Contender, source: Source) -> Setting:
    """Whole jobs leave nothing running, so they can be compared in this process."""
    if len(contender.settings) == 1:
        return contender.settings[0]
    jobs = [contender.prepare(source, **setting) for setting in contender.settings]
    times: list[list[float]] = [[] for _ in jobs]

    def best_first(places: Sequence[int]) -> list[int]:
        for place in places:
            started = time.perf_counter()
            count = jobs[place](lambda size: None, inspect=False)["samples"]
            times[place].append(seconds := time.perf_counter() - started)
            _note(f"  {describe(contender.settings[place])}: {count / seconds:,.0f} samples/s")
        return sorted(places, key=lambda place: min(times[place]))

    finalists = best_first(range(len(jobs)))[:_FINALISTS]
    return contender.settings[best_first(finalists)[0]]


def _take_turns(processes: Sequence[Process], rounds: int) -> list[list[float]]:
    speeds: dict[Process, list[float]] = {process: [] for process in processes}
    for number in range(rounds):
        for process in reversed(processes) if number % 2 else processes:
            speeds[process].append(process.turn())
    return list(speeds.values())


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
