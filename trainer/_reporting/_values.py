"""The means of a step's values over an interval, from the sums that the metrics keep anyway."""

import math
from collections import defaultdict

from .._metrics._means import Metrics


class IntervalValues:
    """Follows a context's metrics, which start anew with each epoch."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._seen = dict(metrics._sums)
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._weights: defaultdict[str, float] = defaultdict(float)

    def follow(self, metrics: Metrics) -> None:
        self._add_latest()
        self._metrics, self._seen = metrics, dict(metrics._sums)

    def read(self) -> None:
        """Have the metrics sum what they can without a new collective. It waits for the device."""
        self._metrics.means()

    def take(self) -> dict[str, float]:
        """The means of the batches that have been summed since the last time."""
        self._add_latest()
        totals, weights = self._totals, self._weights
        self._totals, self._weights = defaultdict(float), defaultdict(float)
        if not any(weight > 0 for weight in weights.values()):
            return {}
        means = {name: totals[name] / weight if weight > 0 else math.nan for name, weight in weights.items()}
        objective = self._metrics._objective
        return means if objective is None else objective.reported(means, weights)

    def _add_latest(self) -> None:
        for name, (total, weight) in self._metrics._sums.items():
            seen_total, seen_weight = self._seen.get(name, (0.0, 0.0))
            self._totals[name] += total - seen_total
            self._weights[name] += weight - seen_weight
        self._seen = dict(self._metrics._sums)
