"""Exact means over several ranks, summed while the next batch is computed."""

from functools import partial

import numpy as np

from ...store._internal import Pending, group_of
from .._model._objective import Objective
from .._team._team import Team
from ._means import Metrics, Table
from ._tallies import Tallies

_DOING = "summing metrics"


class SharedMetrics(Metrics):
    """The sums are those of all ranks, and the same on each.

    Every rank starts the sum of every batch, whether or not anyone reads it, so one rank can read alone. A
    sum has places for the names seen so far. When a rank has a new name, all exchange names and sum the rest.
    """

    def __init__(
        self, objective: Objective, tallies: Tallies | None, team: Team, batches_per_sum: int
    ) -> None:
        super().__init__(objective, tallies)
        self._team = team
        self._batches_per_sum = batches_per_sum

    def _sum_if_due(self) -> None:
        if len(self._waiting) >= self._batches_per_sum:
            self._send()

    def complete(self) -> None:
        if self._waiting:
            self._send()
        self._team.settle()

    def _read(self) -> None:
        self._team.settle()

    def _send(self) -> None:
        self._team.settle()
        (samples, own), names = self._take_waiting(), list(self._sums)
        has_new_names = not own.keys() <= self._sums.keys()
        counts = np.array([(each, has_new_names) for each in samples], np.float64)
        sums = np.stack([counts, *_in_order(own, names, len(samples))])
        pending = self._team.start_sum(sums, _DOING)
        self._team.unsettled = partial(self._receive, pending, sums, names, own)
        # Names are exchanged before a callback can make this rank wait for one that needs them.
        if has_new_names or not own:
            self._team.settle()

    def _receive(self, pending: Pending, sums: Table, names: list[str], own: dict[str, Table]) -> None:
        pending.wait()
        samples, new_names = sums[0].T.astype(int).tolist()
        tables = dict(zip(names, sums[1:], strict=True))
        if any(new_names):
            everyones = group_of(self._team.ranks).training.meet(
                _DOING, [x for x in own if x not in self._sums]
            )
            names = list(dict.fromkeys(name for each in everyones for name in each))
            rest = np.stack(_in_order(own, names, len(samples)))
            self._team.start_sum(rest, _DOING).wait()
            tables.update(zip(names, rest, strict=True))
        self._count(samples, tables)


def _in_order(tables: dict[str, Table], names: list[str], batches: int) -> list[Table]:
    return [tables[name] if name in tables else np.zeros((batches, 2)) for name in names]
