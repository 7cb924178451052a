"""Exact means over several ranks, summed while the next batch is computed."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..store._ranks._collectives import Pending
from ._metrics import Metrics, detached, totals_and_weights
from ._team import Team
from ._values import Term

_DOING = "summing metrics"

#: A row for each batch, of two numbers.
Table = NDArray[np.float64]


class SharedMetrics(Metrics):
    """The sums are those of all ranks, and the same on each.

    Every rank starts the sum of every batch, whether or not anyone reads it, so one rank can read alone. A
    sum has places for the names seen so far. When a rank has a new name, all exchange names and sum the rest.
    """

    def __init__(self, team: Team, *, batches_per_sum: int) -> None:
        super().__init__()
        self._team = team
        self._batches_per_sum = batches_per_sum
        self._unsent: list[tuple[int, dict[str, Term]]] = []

    def add(self, terms: Mapping[str, Term], samples: int) -> None:
        self._unsent.append((samples, {name: detached(term) for name, term in terms.items()}))

    def end_batch(self) -> None:
        if len(self._unsent) >= self._batches_per_sum:
            self._send()

    def complete(self) -> None:
        if self._unsent:
            self._send()
        self._team.settle()

    def _read(self) -> None:
        self._team.settle()

    def _send(self) -> None:
        self._team.settle()
        batches, self._unsent = self._unsent, []
        own, names = _tables([terms for _, terms in batches]), list(self._sums)
        has_new_names = not own.keys() <= self._sums.keys()
        counts = np.array([(samples, has_new_names) for samples, _ in batches], np.float64)
        sums = np.stack([counts, *_in_order(own, names, len(batches))])
        pending = self._team.start_sum(sums, _DOING)
        self._team.unsettled = partial(self._receive, pending, sums, names, own)
        # Names are exchanged before a callback can make this rank wait for one that needs them.
        if has_new_names or not own:
            self._team.settle()

    def _receive(self, pending: Pending, sums: Table, names: list[str], own: dict[str, Table]) -> None:
        pending.wait()
        samples, new_names = sums[0].sum(axis=0).tolist()
        self._samples += int(samples)
        self._count_tables(names, sums[1:])
        if new_names:
            everyones = self._team.ranks._training.meet(_DOING, [x for x in own if x not in self._sums])
            names = list(dict.fromkeys(name for each in everyones for name in each))
            rest = np.stack(_in_order(own, names, len(sums[0])))
            self._team.start_sum(rest, _DOING).wait()
            self._count_tables(names, rest)

    def _count_tables(self, names: list[str], tables: Table) -> None:
        for name, table in zip(names, tables.tolist(), strict=True):
            self._count(name, table)


def _tables(batches: list[dict[str, Term]]) -> dict[str, Table]:
    """Each value's total and weight in each batch."""
    tables = {name: np.zeros((len(batches), 2)) for terms in batches for name in terms}
    for name, table in tables.items():
        rows = [row for row, terms in enumerate(batches) if name in terms]
        table[rows] = list(totals_and_weights(name, [batches[row][name] for row in rows]))
    return tables


def _in_order(tables: dict[str, Table], names: list[str], batches: int) -> list[Table]:
    return [tables[name] if name in tables else np.zeros((batches, 2)) for name in names]
