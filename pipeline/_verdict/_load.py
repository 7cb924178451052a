"""How much of the time each stage, the CPU and the GIL are needed, and so what a change would gain.

A *load* is a share of the interval's time. The run cannot be shorter than its largest load, so when one
stage's load goes, the speed rises by the inverse of the largest that is left.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from .._measuring._readings import COMPUTE, Reading, StageStatistics, StoreStatistics, clues_of

#: Beyond this, costs that were too small to measure decide.
MOST_GAIN = 100.0
_FEWEST_PROBES = 8


@dataclass(frozen=True)
class Load:
    reading: Reading
    store: StoreStatistics | None
    #: The rank's share of the host.
    cores: int
    #: The share of the time that the GPU was busy, which the loop need not have waited for.
    device: float = 0.0

    @property
    def stages(self) -> Mapping[str, StageStatistics]:
        return self.reading.stages

    def fact(self, name: str, key: str) -> Any:
        return self.reading.facts.get(name, {}).get(key)

    def still_tuning(self, name: str) -> bool:
        return bool(self.fact(name, "automatic")) and self.fact(name, "ceiling") is None

    @cached_property
    def loop_cores(self) -> float:
        return self.reading.usage.loop_seconds / self.reading.seconds

    @cached_property
    def counted_cores(self) -> float:
        """Those that the stages and the loop kept busy. Libraries' own threads come on top."""
        return self.loop_cores + sum(stage.cores for stage in self.stages.values())

    @cached_property
    def used_cores(self) -> float:
        in_processes = sum(x.cores for name, x in self.stages.items() if self.fact(name, "processes"))
        return max(self.counted_cores, self.reading.usage.cpu_seconds / self.reading.seconds + in_processes)

    @cached_property
    def stretch(self) -> float:
        """How many times as long computing takes, for queueing for a core."""
        usage = self.reading.usage
        return 1 + usage.queued_seconds / usage.ran_seconds if usage.ran_seconds > 0 else 1.0

    @property
    def full(self) -> bool:
        """Whether this process keeps its cores busy."""
        return self.used_cores >= 0.85 * self.cores

    @property
    def crowded(self) -> bool:
        """Whether threads queue for cores that other processes have taken."""
        return self.stretch >= 1.3 and self.free_cores < 0.75 * self.cores

    @cached_property
    def free_cores(self) -> float:
        """Those that other processes leave, or must yield when the kernel shares them out."""
        return min(self.cores, max(self.used_cores + (self.idle_cores or 0.0), self.cores / self.stretch))

    @property
    def idle_cores(self) -> float | None:
        usage = self.reading.usage
        return usage.idle_seconds / usage.watched_seconds if usage.watched_seconds > 0 else None

    def wanted_cores(self, name: str) -> float:
        """How many of the stage's threads ran or queued for a core, on average."""
        return self.stages[name].cores * self.stretch

    def gil(self, name: str) -> float:
        probes = self.reading.usage.probes
        return clues_of(self.stages[name]).gil_probes / probes if probes >= _FEWEST_PROBES else 0.0

    @cached_property
    def gil_holder(self) -> str | None:
        """The stage that has the GIL most, if that is much of the time and most of its own computing."""
        name = max(self.stages, key=self.gil)
        # Beside a loop that holds the GIL, a stage that merely computes is given half of the probes.
        part = 0.45 if self.gil(name) >= 1.5 * self.gil(COMPUTE) else 0.6
        holds = self.gil(name) >= max(0.2, part * min(1.0, self.wanted_cores(name)))
        return name if holds and not self.fact(name, "processes") else None

    @cached_property
    def loop_blocker(self) -> str | None:
        """The stage whose coroutines hold their loop, though it neither computes nor waits for the GIL."""
        if self.loop_cores * self.stretch >= 0.5 or sum(map(self.gil, self.stages)) >= 0.3:
            return None
        return next((name for name in self.stages if self.fact(name, "fills_loop")), None)

    def lost_to_gil(self, name: str, holder: str | None) -> float:
        """The part of the stage's load that is waiting for `holder` to let go of the GIL."""
        stage, usage = self.stages[name], self.reading.usage
        if holder is None or holder == name or not usage.gil_sleeps:
            return 0.0
        # A thread that waits for the GIL wakes again and again to ask for it, as the probe does.
        by_sleeps = clues_of(stage).sleeps * usage.gil_wait_seconds / usage.gil_sleeps / self.reading.seconds
        not_computing = stage.busy - self.wanted_cores(name) / stage.workers
        return max(0.0, min(by_sleeps / stage.workers, not_computing, self.gil(holder)))

    @cached_property
    def stalled(self) -> dict[str, float]:
        """How long, at least, each stage had no room although the next had nothing to do."""
        _, *stages = self.stages.values()
        return {x.name: max(0.0, x.blocked + after.starved - 1) for x, after in pairwise(stages)}

    def of(self, name: str) -> float:
        stage = self.stages[name]
        return max(stage.busy, self.device) if name == COMPUTE else stage.busy + self.stalled.get(name, 0.0)

    def next_limit(self, without: str, *, cores_saved: float = 0.0, more_cores: bool = False) -> float:
        """The largest load that is left when a stage no longer holds up the rest."""
        loads = [self._at_best(name, without) for name in self.stages if name != without]
        if not more_cores:
            loads.append((self.used_cores - cores_saved) / self.free_cores)
        return min(1.0, max(1 / MOST_GAIN, self.loop_cores, *loads))

    def _at_best(self, name: str, without: str) -> float:
        stage = self.stages[name]
        if self.still_tuning(name):
            # It will be given more workers, so only the GIL and the cores bound it.
            return self.gil(name) if name == self.gil_holder else 0.0
        # Queueing for a core is left out, since the CPU's own load stands for it.
        computing = stage.cores / stage.workers
        waited = 0.0 if self.crowded else computing * (self.stretch - 1)
        waited += self.lost_to_gil(name, without)
        least = max(stage.busy - waited, min(computing, stage.busy))
        return max(least, self.device) if name == COMPUTE else least


def enough(needed: float) -> int:
    """A number of workers with some to spare, since items do not all take equally long."""
    return math.ceil(1.25 * needed)
