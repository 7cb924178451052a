"""The totals over all of a pipeline's runs."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._verdict._advisor import Advisor
from ._compute import ComputeMeter
from ._readings import Reading, StageStatistics
from ._statistics import Statistics

_FIRST_PROBES = 60


class Ledger:
    def __init__(self, workers: Mapping[str, int], advisor: Callable[[], Advisor], lockstep: bool) -> None:
        self._advisor = advisor
        self._lockstep = lockstep
        self._lock = threading.RLock()
        self._runs: list[ComputeMeter] = []
        # Of the runs that have ended.
        self._total = self._warm_up = Reading({name: StageStatistics(name, n) for name, n in workers.items()})
        self._facts: dict[str, Mapping[str, Any]] = {}

    def add(self, run: ComputeMeter) -> None:
        with self._lock:
            ended = [old for old in self._runs if old.finished]
            self._total, self._warm_up, self._facts = self._with(ended)
            run.hurry = _FIRST_PROBES - self._total.usage.probes
            self._runs = [*(old for old in self._runs if old not in ended), run]

    def statistics(self) -> Statistics:
        with self._lock:
            total, warm_up, facts = self._with(self._runs)
        advisor = replace(self._advisor(), lockstep=self._lockstep)
        return Statistics(total.stages, advisor.store, total.usage, warm_up, facts, advisor)

    def _with(self, runs: list[ComputeMeter]) -> tuple[Reading, Reading, dict[str, Mapping[str, Any]]]:
        total, warm_up, facts = self._total, self._warm_up, dict(self._facts)
        for run in runs:
            first, reading = run.warm_up, run.read_all()
            total, warm_up = reading.plus(total), (first or reading).plus(warm_up)
            facts |= {meter.name: {**facts.get(meter.name, {}), **meter.facts} for meter in run.stages}
        return total, warm_up, facts
