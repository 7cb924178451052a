"""Immutable snapshots of what a pipeline has done."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from ._diagnosis import diagnose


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

    def _per_second(self, amount: float) -> float:
        return amount / self.seconds if self.seconds > 0 else 0.0

    def _plus(self, other: Self, sign: int = 1) -> Self:
        counters = (counter.name for counter in fields(self) if counter.name not in ("name", "workers"))
        return replace(self, **{name: getattr(self, name) + sign * getattr(other, name) for name in counters})


class _ByName(Mapping[str, StageStatistics]):
    """A read-only mapping that, unlike `MappingProxyType`, can be copied and pickled."""

    def __init__(self, stages: Mapping[str, StageStatistics]) -> None:
        self._stages = dict(stages)

    def __getitem__(self, name: str) -> StageStatistics:
        return self._stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __repr__(self) -> str:
        return repr(self._stages)


@dataclass(frozen=True)
class Statistics:
    """A snapshot of a pipeline. Time counts only while a loop is consuming it.

    `stages` maps names to `StageStatistics`, from the source to `"compute"`, the loop that takes the results.
    """

    stages: Mapping[str, StageStatistics]
    #: What to change when a stage is the limit, by its name.
    _remedies: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", _ByName(self.stages))

    @property
    def bottleneck(self) -> str:
        """The name of the stage that limits the pipeline."""
        return diagnose(self.stages, self._remedies).bottleneck

    @property
    def advice(self) -> str:
        """A sentence that names the limit and what to change."""
        return diagnose(self.stages, self._remedies).advice

    @property
    def gain(self) -> float:
        return 1.0

    @property
    def store(self) -> None:
        return None

    @property
    def waits(self) -> Mapping[str, float]:
        return {"data": self.stages["compute"].starved, "ranks": 0.0, "checkpoints": 0.0}

    def _with_waits(
        self, *, ranks: float = 0.0, checkpoints: float = 0.0, device: float | None = None
    ) -> "Statistics":
        return self

    def since(self, earlier: "Statistics") -> "Statistics":
        """What happened between an earlier snapshot of the same pipeline and this one."""
        stages = {name: stage._plus(earlier.stages[name], -1) for name, stage in self.stages.items()}
        return replace(self, stages=stages)

    def as_dict(self) -> dict[str, Any]:
        """The rates, shares and verdict, as JSON-able values."""
        shown = ("workers", "samples", "seconds", "samples_per_second", "bytes_per_second")
        shown_shares = ("busy", "starved", "blocked", "queue_fill")
        return {
            "stages": {
                name: {key: getattr(stage, key) for key in (*shown, *shown_shares)}
                for name, stage in self.stages.items()
            },
            "waits": dict(self.waits),
            "store": self.store,
            "gain": self.gain,
            "bottleneck": self.bottleneck,
            "advice": self.advice,
        }

    def __str__(self) -> str:
        width = max(map(len, self.stages))
        lines = [f"{'':{width}}  workers    samples/s      MB/s  busy  starved  blocked  queue"]
        lines += [
            f"{name:{width}}  {stage.workers:7}  {stage.samples_per_second:11,.0f}  "
            f"{stage.bytes_per_second / 1e6:8.1f}  {stage.busy:4.0%}  {stage.starved:7.0%}  "
            f"{stage.blocked:7.0%}  {stage.queue_fill:5.0%}"
            for name, stage in self.stages.items()
        ]
        return "\n".join([*lines, self.advice])
