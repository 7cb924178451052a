"""One rank's measurements of one loader, cut into intervals."""

from collections.abc import Callable
from typing import NamedTuple

from ...pipeline import Interval, Statistics
from ...store._internal import this_thread
from .._metrics._means import Metrics
from ._timing import Timing, Totals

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


class StageWatch:
    """From its making until `close`, it is charged with its thread's waits, unless a later watch is."""

    def __init__(
        self,
        statistics: Callable[[], Statistics],
        place: Callable[[], Place],
        timing: Timing,
        on_close: Callable[["StageWatch"], None],
    ) -> None:
        self.place = place
        self.timing = timing
        self.values = IntervalValues()
        #: When its interval ends, by the reporter's clock.
        self.due = 0.0
        #: Whether a batch has ended since the last cut, which is the same on all ranks.
        self.has_news = False
        self._on_close = on_close
        self._statistics = statistics
        self._first = self._latest = self._read()
        self._last: Totals | None = None
        self._outer_timer, this_thread.timer = this_thread.timer, timing

    def close(self) -> None:
        this_thread.timer = self._outer_timer
        self._last = self._read()
        self._on_close(self)

    def cut(self) -> Statistics:
        """The interval since the last cut."""
        earlier, self._latest = self._latest, self._last or self._read()
        self.has_news = False
        return self._latest.since(earlier)

    def whole(self) -> Statistics:
        """All the intervals that have been cut."""
        return self._latest.since(self._first)

    def _read(self) -> Totals:
        return self.timing.beside(self._statistics())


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
