"""Immutable snapshots of the totals over all of a pipeline's runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from ._interval import StageFigures, StoreFigures
from ._measuring._readings import COMPUTE, StageStatistics, StoreStatistics, plus
from ._verdict._diagnosis import Evidence, Scope, Verdict, Waits, diagnose
from ._verdict._load import Load


class _Step(StageStatistics):
    """A trainer's compute, which is blocked while it saves or a callback runs."""

    @property
    def samples_per_second(self) -> float:
        return self._per_own_second(self.samples)

    @property
    def bytes_per_second(self) -> float:
        return self._per_own_second(self.bytes)

    def _per_own_second(self, amount: float) -> float:
        seconds = self.busy_seconds + self.starved_seconds
        return amount / seconds if seconds > 0 else 0.0


@dataclass(frozen=True)
class Statistics:
    """A snapshot of a pipeline. Time counts only while a loop is consuming it.

    `stages` maps names to `StageStatistics`, from the source to `"compute"`, the loop that takes the results.
    `store` has `hit_rate`, `memory` and `bytes_exchanged`, or is None without a store.
    """

    _evidence: Evidence

    @property
    def stages(self) -> Mapping[str, StageStatistics]:
        stages, waits = self._evidence.total.stages, self._evidence.waits
        compute = stages[COMPUTE]
        if blocked := min(compute.busy_seconds, waits.checkpoints + waits.callbacks):
            step = replace(compute, busy_seconds=compute.busy_seconds - blocked, blocked_seconds=blocked)
            stages = {**stages, COMPUTE: _Step(**vars(step))}
        return MappingProxyType(stages)

    @property
    def store(self) -> StoreStatistics | None:
        return self._evidence.advisor.store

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
        """The shares of its time that compute waited for `data`, `ranks`, `checkpoints` and `callbacks`."""
        return self._evidence.waits.shares(self.stages[COMPUTE])

    @property
    def chunk_decodes(self) -> float | None:
        """How often each chunk is decoded per epoch at this rate, or None if none was."""
        return self._evidence.advisor.chunk_decodes(self.stages)

    @cached_property
    def _verdict(self) -> Verdict:
        return diagnose(self._evidence, Scope())

    def since(self, earlier: "Statistics") -> "Statistics":
        """What happened between an earlier snapshot of the same pipeline and this one."""
        now, then = self._evidence, earlier._evidence
        store = plus(self.store, earlier.store, -1) if self.store and earlier.store else self.store
        total, warm_up = now.total.plus(then.total, -1), now.warm_up.plus(then.warm_up, -1)
        return Statistics(Evidence(total, warm_up, replace(now.advisor, store=store), now.waits))

    def as_dict(self) -> dict[str, Any]:
        """The rates, shares and verdict, as JSON-able values. They are the figures of an `Interval`."""
        return {
            "stages": {name: _figures(stage, StageFigures) for name, stage in self.stages.items()},
            "waits": self.waits,
            "store": self.store and _figures(self.store, StoreFigures),
            "chunk_decodes": self.chunk_decodes,
            **self._verdict._asdict(),
        }

    def __repr__(self) -> str:
        return f"Statistics(stages={dict(self.stages)}, store={self.store})"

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


def _figures(counts: object, schema: type) -> dict[str, Any]:
    return {key: getattr(counts, key) for key in schema.__annotations__}


def _row(stage: StageStatistics) -> str:
    latencies = (stage.latency[key] for key in ("p50", "p99"))
    return (
        f"{stage.workers:7}  {stage.samples_per_second:11,.0f}  {stage.bytes_per_second / 1e6:8.1f}  "
        f"{stage.busy:4.0%}  {stage.starved:7.0%}  {stage.blocked:7.0%}  {stage.queue_fill:5.0%}  "
        f"{stage.cores:5.1f}" + "".join(f"{'-':>9}" if x is None else f"{1000 * x:9.1f}" for x in latencies)
    )


def with_waits(statistics: Statistics, waits: Waits, *, while_paused: float = 0.0) -> Statistics:
    """With what a trainer has timed in the same interval.

    `while_paused` is the part of its waits that fell between two loops, where the pipeline counts no time.
    """
    total, warm_up, advisor, *_ = statistics._evidence
    compute = total.stages[COMPUTE]
    stages = {**total.stages, COMPUTE: replace(compute, busy_seconds=compute.busy_seconds + while_paused)}
    return Statistics(Evidence(total._replace(stages=stages), warm_up, advisor, waits))


def with_start(statistics: Statistics) -> Statistics:
    """To be judged with the time to its first result, which is no warm-up if each short pass pays it."""
    return Statistics(statistics._evidence._replace(start_counts=True))


def added(later: Statistics, earlier: Statistics) -> Statistics:
    """Two intervals as one."""
    now, then = later._evidence, earlier._evidence
    store = plus(later.store, earlier.store) if later.store and earlier.store else later.store
    total, warm_up = now.total.plus(then.total), now.warm_up.plus(then.warm_up)
    advisor, waits = replace(now.advisor, store=store), now.waits.plus(then.waits)
    return Statistics(Evidence(total, warm_up, advisor, waits, now.start_counts))


def verdict_in(statistics: Statistics, scope: Scope) -> Verdict:
    return diagnose(statistics._evidence, scope)


def least_seconds(statistics: Statistics) -> float:
    """How long the stages would have needed, had compute never kept them waiting."""
    total, _, advisor, *_ = statistics._evidence
    if (seconds := next(iter(total.stages.values())).seconds) <= 0:
        return 0.0
    return seconds * Load(total, advisor.store, advisor.cores).next_limit(COMPUTE, more_cores=True)


def slowest_hook(statistics: Statistics) -> str:
    return statistics._evidence.waits.slowest_hook
