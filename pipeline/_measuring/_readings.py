"""What the meters have counted. Counts only grow, so an interval is the difference of two readings."""

import math
import operator
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

COMPUTE = "compute"

_SHORTEST, _PER_DOUBLING = 1e-6, 8
#: Latencies are counted in fixed buckets, so that they take constant memory and can be subtracted. Those
#: reach from a microsecond to over an hour, and a bucket's middle is within 5% of all that it counts.
BUCKETS = 32 * _PER_DOUBLING
_ENDS = [_SHORTEST * 2 ** (number / _PER_DOUBLING) for number in range(1, BUCKETS)]

_Counts = TypeVar("_Counts", "StageStatistics", "StoreStatistics", "Usage")
_LEVELS = ("name", "workers", "memory")


def bucket_of(seconds: float) -> int:
    return bisect_left(_ENDS, seconds)


def _percentile(counts: Sequence[int], share: float) -> float | None:
    if not (total := sum(counts)):
        return None
    bucket = bisect_left(list(accumulate(counts)), share * total)
    return _SHORTEST * math.pow(2, (bucket + 0.5) / _PER_DOUBLING)


def plus(later: _Counts, other: _Counts, sign: int = 1) -> _Counts:
    """The sum of two records of counts, or with -1 their difference. A level keeps its later value."""
    combine = operator.add if sign > 0 else operator.sub

    def add(own: Any, more: Any) -> Any:
        if isinstance(own, tuple):
            return getattr(own, "_make", tuple)(map(combine, own, more))
        if not isinstance(own, StageStatistics | StoreStatistics):
            return combine(own, more)
        names = vars(own).keys() - _LEVELS
        return replace(own, **{name: add(getattr(own, name), getattr(more, name)) for name in names})

    total: _Counts = add(later, other)
    return total


class Clues(NamedTuple):
    """What is counted of a stage only for the verdict."""

    #: How often its threads went to sleep within a call: for input and output, a lock or the GIL.
    sleeps: int = 0
    #: Its part of the probes that found the GIL taken.
    gil_probes: float = 0.0
    #: The samples in the chunks that it decoded.
    decoded: int = 0


@dataclass(frozen=True)
class StageStatistics:
    """One stage's work.

    Its time is shared over its workers and falls in three parts. A stage is *busy* while its work runs,
    *starved* while it waits for the stage before, and *blocked* while the stage after has not taken its
    results. The stage that limits a pipeline is busy; those before it are blocked, those after it starved.
    """

    name: str
    workers: int
    samples: int = 0
    bytes: int = 0
    busy_seconds: float = 0.0
    starved_seconds: float = 0.0
    blocked_seconds: float = 0.0
    #: The fill of the stage's outgoing queue, from 0 to 1, summed over time.
    fill_seconds: float = 0.0
    #: The CPU time of its threads and worker processes.
    cpu_seconds: float = 0.0
    _latencies: tuple[int, ...] = field(default=(0,) * BUCKETS, repr=False)
    _clues: Clues = field(default=Clues(), repr=False)

    @property
    def seconds(self) -> float:
        return self.busy_seconds + self.starved_seconds + self.blocked_seconds

    @property
    def samples_per_second(self) -> float:
        return self._per_second(self.samples)

    @property
    def bytes_per_second(self) -> float:
        return self._per_second(self.bytes)

    @property
    def busy(self) -> float:
        """The share of the time spent working, from 0 to 1."""
        return self._per_second(self.busy_seconds)

    @property
    def starved(self) -> float:
        """The share of the time spent waiting for input, from 0 to 1."""
        return self._per_second(self.starved_seconds)

    @property
    def blocked(self) -> float:
        """The share of the time spent waiting for room, from 0 to 1."""
        return self._per_second(self.blocked_seconds)

    @property
    def queue_fill(self) -> float:
        """How full the stage's outgoing queue was on average, from 0 to 1."""
        return self._per_second(self.fill_seconds)

    @property
    def cores(self) -> float:
        """How many cores it kept busy on average."""
        return self._per_second(self.cpu_seconds)

    @property
    def latency(self) -> dict[str, float | None]:
        """The seconds that one item took, as `p50`, `p90` and `p99`. They are None until one has finished."""
        return {f"p{percent}": _percentile(self._latencies, percent / 100) for percent in (50, 90, 99)}

    def _per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds > 0 else 0.0


def clues_of(stage: StageStatistics) -> Clues:
    return stage._clues


@dataclass(frozen=True)
class StoreStatistics:
    """This rank's part of the store, for all the loaders that share it."""

    #: Samples that were asked of this rank, by itself or another, and that it had or had not.
    hits: int = 0
    misses: int = 0
    #: The bytes of samples that it keeps in memory now.
    memory: int = 0
    #: The bytes of samples that it sent to other ranks and received from them.
    bytes_exchanged: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class Usage(NamedTuple):
    """The whole process's use of the CPU and the GIL."""

    #: The CPU time of the background loop.
    loop_seconds: float = 0.0
    #: How long a sample of its threads ran, and how long they stood in the queue for a core.
    ran_seconds: float = 0.0
    queued_seconds: float = 0.0
    #: How long its cores stood idle, all together, within the seconds that they were watched.
    idle_seconds: float = 0.0
    watched_seconds: float = 0.0
    probes: int = 0
    #: How long the probes that found the GIL taken waited for it, and how often they slept meanwhile.
    gil_wait_seconds: float = 0.0
    gil_sleeps: int = 0
    #: The CPU time of all its threads.
    cpu_seconds: float = 0.0
    #: The batches that compute has finished.
    batches: int = 0


class Reading(NamedTuple):
    """All the meters of a run, or of several."""

    stages: Mapping[str, StageStatistics]
    usage: Usage = Usage()
    #: What each stage last noted about itself.
    facts: Mapping[str, Mapping[str, Any]] = {}

    @property
    def seconds(self) -> float:
        return self.stages[COMPUTE].seconds

    def plus(self, earlier: "Reading", sign: int = 1) -> "Reading":
        stages = {
            name: plus(stage, earlier.stages[name], sign) if name in earlier.stages else stage
            for name, stage in self.stages.items()
        }
        facts = {name: {**earlier.facts.get(name, {}), **own} for name, own in self.facts.items()}
        return Reading(stages, plus(self.usage, earlier.usage, sign), facts)
