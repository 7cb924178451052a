"""Exact means of the values that steps return, on one rank or summed over several."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from ...stages._internal import doubles_on_host
from ...store._internal import Pending
from .._team._team import Team
from ._tallies import Tallies
from ._values import Number, Term

#: Reading a tensor makes the host wait for the device, so values wait until either count is reached.
_BATCHES_PER_READ = 128
_SAMPLES_PER_READ = 1 << 20

#: A row for each batch, of a total and a weight.
Table = NDArray[np.float64]
#: A total and a weight for each name.
Totals = dict[str, tuple[float, float]]
#: Turns the means of a pass, given their weights, into what is reported of them.
Reported = Callable[[dict[str, float], Mapping[str, float]], dict[str, float]]


_DOING = "summing metrics"


class Metrics:
    """Totals and weights in float64. Batches are added in order, so when they are read changes no bit."""

    def __init__(self, reported: Reported | None = None, tallies: Tallies | None = None) -> None:
        self._reported = reported
        #: The metrics that are not means, or else their saved state, until something takes it over.
        self.tallies = tallies
        self._saved_tallies: Mapping[str, Any] = {}
        self._samples = 0
        #: Of the batches that have been read.
        self.sums: Totals = {}
        #: The latest batches' samples and values, which are not in the sums yet.
        self._waiting: list[tuple[int, dict[str, Term]]] = []
        self._waiting_samples = 0
        #: The batches since `commit`, and the sums without them once any is in the sums.
        self._uncommitted = 0
        self._committed: tuple[int, Totals] | None = None

    def add(self, terms: Mapping[str, Term], samples: int) -> None:
        self._waiting.append((samples, {name: term.detached() for name, term in terms.items()}))
        self._waiting_samples += samples
        self._uncommitted += 1

    def end_batch(self) -> None:
        """On several ranks, all call this after each batch."""
        if self.tallies is not None:
            self.tallies.end_batch()
        self._sum_if_due()

    def _sum_if_due(self) -> None:
        if len(self._waiting) >= _BATCHES_PER_READ or self._waiting_samples >= _SAMPLES_PER_READ:
            self._read()

    def complete(self) -> None:
        """Bring the sums up to the last batch. On several ranks, all call this."""
        self._read()

    def commit(self) -> None:
        """The batches so far are part of an optimizer step."""
        self._uncommitted, self._committed = 0, None
        if self.tallies is not None:
            self.tallies.commit()

    def roll_back(self) -> None:
        """Complete the sums, without the batches since `commit`: an error has cut their step short."""
        if self.tallies is not None:
            self.tallies.roll_back()
        while self._waiting and self._uncommitted:
            self._waiting.pop()
            self._uncommitted -= 1
        self.complete()
        if self._committed is not None:
            self._samples, self.sums = self._committed
        self.commit()

    def means(self) -> dict[str, float]:
        """`samples`, and each value's mean. A value whose weights sum to zero has the mean NaN."""
        self._read()
        return {"samples": self._samples, **self.means_of(self.sums)}

    def means_of(self, sums: Totals) -> dict[str, float]:
        """What is reported of such sums, which may be those of a part of the pass."""
        means = {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}
        weights = {name: weight for name, (_, weight) in sums.items()}
        return means if self._reported is None else self._reported(means, weights)

    def results(self) -> dict[str, Any]:
        """The means, and what the metric objects compute, which may take long."""
        return self.means() | ({} if self.tallies is None else self.tallies.results())

    def total(self, name: str) -> float:
        self._read()
        return self.sums.get(name, (0.0, 0.0))[0]

    def state_dict(self) -> dict[str, Any]:
        self._read()
        state = {"samples": self._samples, "sums": [[name, *sums] for name, sums in self.sums.items()]}
        tallies = self._saved_tallies if self.tallies is None else self.tallies.state_dict()
        return state | ({"objects": tallies} if tallies else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._samples = state["samples"]
        self.sums = {name: (total, weight) for name, total, weight in state["sums"]}
        if self.tallies is not None:
            self.tallies.load_state_dict(state.get("objects", {}), begun=self._samples > 0)
        elif self._reported is None:
            self._saved_tallies = state.get("objects", {})

    def _read(self) -> None:
        if self._waiting:
            self._count(*self._take_waiting())

    def _take_waiting(self) -> tuple[list[int], dict[str, Table]]:
        batches, self._waiting, self._waiting_samples = self._waiting, [], 0
        return [samples for samples, _ in batches], _tables([terms for _, terms in batches])

    def _count(self, samples: list[int], tables: Mapping[str, Table]) -> None:
        """Add the batches that came just before those that are waiting."""
        committed = len(samples) + len(self._waiting) - self._uncommitted
        if 0 <= committed < len(samples):
            self._count_rows(samples, tables, slice(committed))
            self._committed = self._samples, dict(self.sums)
            self._count_rows(samples, tables, slice(committed, None))
        else:
            self._count_rows(samples, tables, slice(None))

    def _count_rows(self, samples: list[int], tables: Mapping[str, Table], rows: slice) -> None:
        self._samples += sum(samples[rows])
        for name, table in tables.items():
            for total, weight in table[rows].tolist():
                summed_total, summed_weight = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = (summed_total + total, summed_weight + weight)


def _tables(batches: list[dict[str, Term]]) -> dict[str, Table]:
    """Each value's total and weight in each batch."""
    tables = {}
    for name in dict.fromkeys(name for terms in batches for name in terms):
        rows = [row for row, terms in enumerate(batches) if name in terms]
        tables[name] = np.zeros((len(batches), 2))
        tables[name][rows] = list(_totals_and_weights(name, [batches[row][name] for row in rows]))
    return tables


def _totals_and_weights(name: str, terms: Iterable[Term]) -> Iterator[tuple[float, float]]:
    """Each batch's total and weight. A batch of zero weight has the total zero."""
    values, repeats, weights = zip(*terms, strict=True)
    for total, times, weight in zip(_sums(values), repeats, _sums(weights), strict=True):
        if not weight >= 0:
            raise ValueError(
                f"step returned {name!r} as a Mean of weight {weight}, which has no meaning. "
                "A weight counts something: make it zero or more."
            )
        yield total * times if weight else 0.0, weight


def _sums(numbers: Iterable[Number]) -> Iterator[float]:
    """The sum of each, with one transfer for each run of tensors that are alike."""
    for layout, alike in groupby(numbers, key=_layout):
        if layout is None:
            yield from map(float, alike)
        else:
            stacked = doubles_on_host(torch.stack(cast(list[torch.Tensor], list(alike))))
            # Unlike torch's, NumPy's sum of a row does not depend on the other rows or on threads.
            with np.errstate(invalid="ignore", over="ignore"):
                sums = stacked.numpy().reshape(len(stacked), -1).sum(axis=1)
            yield from sums.tolist()


def _layout(number: Number) -> object:
    return (number.shape, number.dtype, number.device) if isinstance(number, torch.Tensor) else None


class SharedMetrics(Metrics):
    """The sums are those of all ranks, and the same on each.

    Every rank starts the sum of every batch, whether or not anyone reads it, so one rank can read alone. A
    sum has places for the names seen so far. When a rank has a new name, all exchange names and sum the rest.
    """

    def __init__(self, reported: Reported, tallies: Tallies | None, team: Team, batches_per_sum: int) -> None:
        super().__init__(reported, tallies)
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
        (samples, own), names = self._take_waiting(), list(self.sums)
        has_new_names = not own.keys() <= self.sums.keys()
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
            everyones = self._team.group.training.meet(_DOING, [x for x in own if x not in self.sums])
            names = list(dict.fromkeys(name for each in everyones for name in each))
            rest = np.stack(_in_order(own, names, len(samples)))
            self._team.start_sum(rest, _DOING).wait()
            tables.update(zip(names, rest, strict=True))
        self._count(samples, tables)


def _in_order(tables: dict[str, Table], names: list[str], batches: int) -> list[Table]:
    return [tables[name] if name in tables else np.zeros((batches, 2)) for name in names]
