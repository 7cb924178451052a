"""Immutable snapshots of what a pipeline has done."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from .._verdict._advisor import Advisor
from .._verdict._diagnosis import Verdict, Waits, diagnose
from ._readings import COMPUTE, Reading, StageStatistics, StoreStatistics, Usage, plus

_RATES = ("workers", "samples", "seconds", "samples_per_second", "bytes_per_second")
_SHARES = ("busy", "starved", "blocked", "queue_fill")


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
    `store` has `hit_rate`, `memory` and `bytes_exchanged`, or is None without a store.
    """

    stages: Mapping[str, StageStatistics]
    store: StoreStatistics | None = None
    _usage: Usage = field(default=Usage(), repr=False)
    #: The part of all this that came before each run's first result was finished with.
    _warm_up: Reading = field(default=Reading({}), repr=False)
    #: What each stage last noted about itself.
    _facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    _advisor: Advisor = field(default_factory=Advisor, repr=False)
    _waited: Waits = field(default=Waits(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", _ByName(self.stages))

    @property
    def bottleneck(self) -> str:
        """The name of the stage that limits the pipeline."""
        return self._verdict.bottleneck

    @property
    def gain(self) -> float:
        """How many times as fast the run could be without that limit, until it meets the next."""
        return self._verdict.gain

    @property
    def advice(self) -> str:
        """A sentence or two that name the limit, its cause and what to change."""
        return self._verdict.advice

    @property
    def waits(self) -> dict[str, float]:
        """The shares of its time that compute waited for `data`, other `ranks` and `checkpoints`."""
        return self._waited.shares(self.stages[COMPUTE])

    @property
    def chunk_decodes(self) -> float | None:
        """How often each chunk is decoded per epoch at this rate, or None if none was."""
        return self._advisor.chunk_decodes(self.stages)

    @property
    def _reading(self) -> Reading:
        return Reading(self.stages, self._usage)

    @cached_property
    def _verdict(self) -> Verdict:
        return diagnose(self._reading, self._warm_up, self._facts, self.store, self._advisor, self._waited)

    def since(self, earlier: "Statistics") -> "Statistics":
        """What happened between an earlier snapshot of the same pipeline and this one."""
        stages, usage = self._reading.plus(earlier._reading, -1)
        store = plus(self.store, earlier.store, -1) if self.store and earlier.store else self.store
        warm_up = self._warm_up.plus(earlier._warm_up, -1)
        return replace(self, stages=stages, store=store, _usage=usage, _warm_up=warm_up)

    def _with_waits(
        self, *, ranks: float = 0.0, checkpoints: float = 0.0, device: float | None = None
    ) -> "Statistics":
        """With the seconds that a trainer waited in the same interval, and those that its GPU was busy."""
        return replace(self, _waited=Waits(ranks, checkpoints, device))

    def as_dict(self) -> dict[str, Any]:
        """The rates, shares and verdict, as JSON-able values."""
        return {
            "stages": {
                name: {key: getattr(stage, key) for key in (*_RATES, *_SHARES, "cores", "latency")}
                for name, stage in self.stages.items()
            },
            "waits": self.waits,
            "store": self.store
            and {key: getattr(self.store, key) for key in ("hit_rate", "memory", "bytes_exchanged")},
            "chunk_decodes": self.chunk_decodes,
            **self._verdict._asdict(),
        }

    def __str__(self) -> str:
        width = max(map(len, self.stages))
        columns = "workers    samples/s      MB/s  busy  starved  blocked  queue  cores   p50 ms   p99 ms"
        lines = [f"{'':{width}}  {columns}"]
        lines += [f"{name:{width}}  {_row(stage)}" for name, stage in self.stages.items()]
        if store := self.store:
            lines.append(
                f"store: {store.hit_rate:.0%} hits, {store.memory / 1e6:,.1f} MB in memory, "
                f"{store.bytes_exchanged / 1e6:,.1f} MB exchanged"
            )
        return "\n".join([*lines, self.advice])


def _row(stage: StageStatistics) -> str:
    latencies = (stage.latency[key] for key in ("p50", "p99"))
    return (
        f"{stage.workers:7}  {stage.samples_per_second:11,.0f}  {stage.bytes_per_second / 1e6:8.1f}  "
        f"{stage.busy:4.0%}  {stage.starved:7.0%}  {stage.blocked:7.0%}  {stage.queue_fill:5.0%}  "
        f"{stage.cores:5.1f}" + "".join(f"{'-':>9}" if x is None else f"{1000 * x:9.1f}" for x in latencies)
    )
