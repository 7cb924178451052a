"""One rank's measurements of one loader, cut into intervals."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...pipeline import Interval, Statistics
from ...pipeline._internal import Waits, with_start, with_waits
from .._metrics._means import Metrics
from ._timesheet import Path, Timesheet
from ._whole_call import TRAINING

#: What a watch's time divides into. Where they are nested, the first counts.
_KINDS = ("checkpoints", "ranks", "callbacks", "data", "pass")
#: The name of a model that the user did not name. Titles and lines of metrics leave it out.
UNNAMED = Interval.model

#: Each value's total and weight.
_Sums = dict[str, tuple[float, float]]


class Place(NamedTuple):
    """Whose work it is, and how much training has been finished."""

    model: str
    mode: str
    epoch: int
    step: int


class _Totals(NamedTuple):
    """A loader's statistics and a timesheet's seconds at one moment."""

    statistics: Statistics
    on_host: Mapping[Path, float]
    on_device: Mapping[Path, float]


class StageWatch:
    """From its making until `close`, it is charged with its thread's waits, unless a later watch is."""

    def __init__(
        self,
        statistics: Callable[[], Statistics],
        place: Callable[[], Place],
        sheet: Timesheet,
        on_close: Callable[["StageWatch"], None],
    ) -> None:
        self.place = place
        self.values = IntervalValues()
        #: When its interval ends, by the reporter's clock, and whether one has ended that is not cut yet.
        self.due, self.is_overdue = 0.0, False
        #: Whether a batch has ended since the last cut, and whether any has. Both are the same on all ranks.
        self.has_news = self.has_batches = False
        self.activity = dict(sheet.path)["activity"]
        self.is_a_callbacks = "callbacks" in dict(sheet.path)
        self._on_close = on_close
        self._statistics = statistics
        sheet.begin("watch")
        self._sheet, self._path = sheet, sheet.path
        self._first = self._latest = self._read()
        self._last: _Totals | None = None

    def close(self) -> None:
        self._sheet.end()
        self._last = self._read()
        self._on_close(self)

    def cut(self) -> Statistics:
        """The interval since the last cut."""
        earlier, self._latest = self._latest, self._last or self._read()
        self.has_news = self.is_overdue = False
        return self._between(earlier, self._latest)

    def whole(self) -> Statistics:
        return self._between(self._first, self._last or self._read())

    def _read(self) -> _Totals:
        return _Totals(self._statistics(), self._sheet.on_host(), self._sheet.on_device())

    def _between(self, earlier: _Totals, later: _Totals) -> Statistics:
        statistics = later.statistics.since(earlier.statistics)
        seconds, hooks, paused = self._sorted(earlier.on_host, later.on_host)
        on_device, hooks_on_device, _ = self._sorted(earlier.on_device, later.on_device)
        busy = None
        if (measured := sum(on_device.values())) > 0:
            # The events lag behind the host, so it is their shares that are applied to the interval.
            scale = (statistics.stages["compute"].seconds + paused) / measured
            seconds, hooks = {kind: scale * x for kind, x in on_device.items()}, hooks_on_device
            busy = seconds["pass"]
        slowest = max(hooks, key=hooks.__getitem__, default="")
        waits = Waits(seconds["ranks"], seconds["checkpoints"], seconds["callbacks"], busy, slowest)
        statistics = with_waits(statistics, waits, while_paused=paused)
        return statistics if self.activity == TRAINING else with_start(statistics)

    def _sorted(
        self, earlier: Mapping[Path, float], later: Mapping[Path, float]
    ) -> tuple[dict[str, float], dict[str, float], float]:
        """Its seconds by kind, those of each hook, and how many passed while the loader's clock stood."""
        seconds, paused, depth = dict.fromkeys(_KINDS, 0.0), 0.0, len(self._path)
        hooks: defaultdict[str, float] = defaultdict(float)
        for path, total in later.items():
            inner: dict[str, str] = dict(path[depth:])
            if path[:depth] != self._path or "watch" in inner or "tournament" in inner:
                continue
            in_pass = "pass" in inner and "activity" not in inner
            if "activity" in inner:  # the hook that asks for an evaluation is not charged with it
                inner = dict(path[max(i for i, (kind, _) in enumerate(path) if kind == "activity") :])
            if (kind := next((kind for kind in _KINDS if kind in inner), None)) is not None:
                gained = total - earlier.get(path, 0.0)
                seconds[kind] += gained
                paused += 0.0 if in_pass else gained
                if kind == "callbacks":
                    hooks[inner[kind]] += gained
        return seconds, hooks, paused


class IntervalValues:
    """The means of a step's values over an interval, from the sums that the metrics keep anyway."""

    def __init__(self) -> None:
        self._metrics = Metrics()
        self._seen: _Sums = {}
        self._gained: _Sums = {}

    def follow(self, metrics: Metrics) -> None:
        """Go on with these from where they stand. Each epoch has its own."""
        self._add_latest()
        self._metrics, self._seen = metrics, dict(metrics.sums)

    def read(self) -> None:
        """Have the metrics sum what they can without a new collective. It waits for the device."""
        self._metrics.means()

    def take(self) -> dict[str, float]:
        """The means of the batches that have been summed since the last time."""
        self._add_latest()
        gained, self._gained = self._gained, {}
        return self._metrics.means_of(gained) if any(weight > 0 for _, weight in gained.values()) else {}

    def _add_latest(self) -> None:
        seen, self._seen = self._seen, dict(self._metrics.sums)
        for name, (total, weight) in self._seen.items():
            seen_total, seen_weight = seen.get(name, (0.0, 0.0))
            own_total, own_weight = self._gained.get(name, (0.0, 0.0))
            self._gained[name] = own_total + (total - seen_total), own_weight + (weight - seen_weight)
