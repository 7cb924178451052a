"""Why a stage is slow, and the setting that cures it. A loader refines this with its own settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .._measuring._readings import COMPUTE, StageStatistics, StoreStatistics
from ._load import MOST_GAIN, Load, enough

#: More calls at once than this are not suggested.
MOST_WORKERS = 256


class Remedy(NamedTuple):
    cause: str
    change: str
    gain: float


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Advisor:
    """What a pipeline's owner knows at the time of a snapshot. It holds plain values only."""

    cores: int = field(default_factory=_usable_cores)
    store: StoreStatistics | None = None
    #: Whether all stages take turns on one thread.
    lockstep: bool = False
    #: Whether the source is drawn only when the loop asks for a result.
    on_demand: bool = False

    def chunk_decodes(self, stages: Mapping[str, StageStatistics]) -> float | None:
        return None

    def blamed(self, load: Load, name: str) -> str:
        """What the user calls the work that limits that stage."""
        return name

    def has_workers(self, load: Load, name: str) -> bool:
        """Whether the user can set how many calls the stage makes at once."""
        return name != next(iter(load.stages))

    def more_workers(self, load: Load, name: str, count: int) -> str:
        return f"give its Stage workers={count}"

    def on_processes(self, name: str, count: int) -> str:
        return f"let it hand its work to a pool of {count} processes"

    def cheaper(self, load: Load, name: str) -> str:
        if name == next(iter(load.stages)):
            return "move its slow work into a Stage with several workers"
        return "make its work cheaper"

    def remedy(self, load: Load, name: str) -> Remedy:
        """For the stage that limits the run."""
        return (
            self.for_blocking(load, name)
            or self.for_gil(load, name)
            or self.for_stall(load, name)
            or self.for_loop(load, name)
            or self.for_cpu(load, name)
            or self.for_concurrency(load, name)
            or self.for_the_rest(load, name)
        )

    def for_blocking(self, load: Load, name: str) -> Remedy | None:
        if name != load.loop_blocker:
            return None
        # The other stages' times are those of waiting for the loop, and say nothing.
        gain = 1 / max(load.stages[COMPUTE].busy, load.used_cores, 1 / MOST_GAIN)
        cause = "Its coroutine blocks without awaiting, so the calls go one at a time"
        return Remedy(cause, "make it a plain def that runs on threads", gain)

    def for_gil(self, load: Load, name: str) -> Remedy | None:
        if name != load.gil_holder:
            return None
        floor, wanted = load.next_limit(name), min(1.0, load.wanted_cores(name))
        count = max(1, min(self.cores, enough(wanted / floor)))
        cause = f"It holds the GIL {load.gil(name):.0%} of the time"
        change = self.on_processes(name, count)
        if self.cores == 1:
            change = f"give the rank more than its one core and {self.on_processes(name, 2)}"
            floor, count = max(load.next_limit(name, more_cores=True), load.used_cores / 2), 2
        elif load.full and floor > 0.9:
            return None  # processes would find no core to run on
        return Remedy(cause, change, 1 / max(floor, wanted / count))

    def for_stall(self, load: Load, name: str) -> Remedy | None:
        stage = load.stages[name]
        if load.stalled.get(name, 0.0) <= stage.busy and load.fact(name, "ceiling") != "memory":
            return None
        floor = load.next_limit(name)
        if stage.queue_fill > 0.25 and load.fact(name, "ceiling") != "memory":
            cause = "A few slow items hold up those behind them"
            return Remedy(cause, "find out why those are slow", 1 / max(floor, stage.busy))
        floor = floor if load.fact(name, "automatic") else max(floor, stage.busy)
        return Remedy("Its results fill its share of the memory", "raise memory=", 1 / floor)

    def for_loop(self, load: Load, name: str) -> Remedy | None:
        full = load.loop_cores * load.stretch >= 0.8 or load.fact(name, "fills_loop")
        if not full or load.wanted_cores(name) > 0.5:
            return None
        cause = "The thread that runs the coroutines and passes items on is fully busy"
        change = "move computing out of coroutines, or use larger batches"
        # Which stage's coroutines those are is not measured, so only compute's own share is sure to stay.
        *_, compute = load.stages.values()
        return Remedy(cause, change, 1 / max(compute.busy, load.next_limit(name) - load.loop_cores, 0.1))

    def for_cpu(self, load: Load, name: str) -> Remedy | None:
        computes = self.computes(load, name)
        if computes and load.crowded:
            cause = f"The CPU is full: other processes make computing take {load.stretch:.1f} times as long"
            gain = min(load.stretch, self.cores / load.used_cores)
            return Remedy(cause, "give this job cores of its own", gain)
        if not (load.full and (computes or load.stretch >= 1.15)) and load.fact(name, "ceiling") != "cores":
            return None
        cause = f"The CPU is full: {load.used_cores:.1f} of this rank's {self.cores} cores are busy"
        change = f"use more cores or {self.cheaper(load, name)}"
        return Remedy(cause, change, 1 / load.next_limit(name, more_cores=True))

    def for_concurrency(self, load: Load, name: str) -> Remedy | None:
        if not self.has_workers(load, name) or load.fact(name, "ceiling") not in (None, "most"):
            return None
        now = load.stages[name].workers
        floor, needed = load.next_limit(name), load.stages[name].busy * now
        computes = self.computes(load, name)
        count = min(max(now + 1, enough(needed / floor)), self.cores if computes else MOST_WORKERS)
        if count <= now:
            return None
        cause = f"It {'computes' if computes else 'mostly waits'}, with only {now} at a time"
        if load.still_tuning(name):
            cause += ", which is still being tuned"
        return Remedy(cause, self.more_workers(load, name, count), 1 / max(floor, needed / count))

    def for_the_rest(self, load: Load, name: str) -> Remedy:
        ceiling, cause = load.fact(name, "ceiling"), f"It is busy {load.stages[name].busy:.0%} of the time"
        if ceiling == "no gain":
            cause = "More workers did not help"
        elif load.still_tuning(name):
            cause = "Its workers are still being tuned"
            return Remedy(cause, f"let it run longer or {self.cheaper(load, name)}", self.without(load, name))
        return Remedy(cause, self.cheaper(load, name), self.without(load, name))

    def computes(self, load: Load, name: str) -> bool:
        """Whether the stage's calls mostly compute, as against wait."""
        stage = load.stages[name]
        at_once = min(stage.workers, self.cores)
        return load.wanted_cores(name) > 0.6 * stage.busy * at_once

    def without(self, load: Load, name: str) -> float:
        """The gain if the stage cost nothing."""
        return 1 / load.next_limit(name, cores_saved=load.stages[name].cores)
