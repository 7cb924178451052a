"""One rank's measurements of one loader, cut into intervals."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...pipeline import Statistics
from ...stages import Loader
from ...store._internal import this_thread
from .._state._context import Context
from ._timing import DeviceClock, Timing
from ._values import IntervalValues


class _Reading(NamedTuple):
    """Totals so far."""

    statistics: Statistics
    waits: Mapping[str, float]
    between_passes: float
    device: Mapping[str, float]


class StageWatch:
    """From its making until `close`, it is charged with its thread's waits, unless a later watch is."""

    def __init__(
        self,
        loader: Loader,
        context: Context,
        device: DeviceClock | None,
        on_close: Callable[["StageWatch"], None],
    ) -> None:
        self.loader = loader
        self.context = context
        self.timing = Timing(device)
        self.values = IntervalValues(context._metrics)
        #: When its interval ends, by `time.monotonic`.
        self.due = 0.0
        #: Whether a batch has ended since the last cut, which is the same on all ranks.
        self.has_news = False
        self._on_close = on_close
        self._first = self._latest = self._read()
        self._last: _Reading | None = None
        self._outer_timer, this_thread.timer = this_thread.timer, self.timing

    def close(self) -> None:
        this_thread.timer = self._outer_timer
        self._last = self._read()
        self._on_close(self)

    def cut(self) -> Statistics:
        """The interval since the last cut."""
        earlier, self._latest = self._latest, self._last or self._read()
        self.has_news = False
        return _between(earlier, self._latest)

    def whole(self) -> Statistics:
        """All the intervals that have been cut."""
        return _between(self._first, self._latest)

    def _read(self) -> _Reading:
        timing = self.timing
        device = {} if timing.device is None else dict(timing.device.seconds)
        return _Reading(self.loader.statistics(), dict(timing.seconds), timing.between_passes, device)


def _between(earlier: _Reading, later: _Reading) -> Statistics:
    statistics = later.statistics.since(earlier.statistics)
    compute = statistics.stages["compute"]
    busy = compute.busy_seconds + later.between_passes - earlier.between_passes
    compute = replace(compute, busy_seconds=busy)
    statistics = replace(statistics, stages={**statistics.stages, "compute": compute})
    device = _gained(earlier.device, later.device)
    if (measured := sum(device.values())) > 0:
        # The events lag behind the host, so it is their shares that are applied to the interval.
        scale = compute.seconds / measured
        ranks, checkpoints, computing = (
            scale * device.get(kind, 0.0) for kind in ("ranks", "checkpoints", "compute")
        )
        return statistics._with_waits(ranks=ranks, checkpoints=checkpoints, device=computing)
    return statistics._with_waits(**_gained(earlier.waits, later.waits))


def _gained(earlier: Mapping[str, float], later: Mapping[str, float]) -> dict[str, float]:
    return {kind: seconds - earlier.get(kind, 0.0) for kind, seconds in later.items()}
