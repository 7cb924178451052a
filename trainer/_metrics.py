"""Exact means of the values that steps return."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch

from ._values import Number, Term

#: Reading a tensor makes the host wait for the device, so values wait until either count is reached.
_BATCHES_PER_READ = 128
_SAMPLES_PER_READ = 1 << 20


class Metrics:
    """Totals and weights in float64. Batches are added in order, so when they are read changes no bit."""

    def __init__(self) -> None:
        self._samples = 0
        self._sums: dict[str, tuple[float, float]] = {}
        self._unread: dict[str, list[Term]] = {}
        self._unread_batches = self._unread_samples = 0

    def add(self, terms: Mapping[str, Term], samples: int) -> None:
        self._samples += samples
        for name, term in terms.items():
            self._unread.setdefault(name, []).append(detached(term))
        self._unread_batches += 1
        self._unread_samples += samples
        if self._unread_batches >= _BATCHES_PER_READ or self._unread_samples >= _SAMPLES_PER_READ:
            self._read()

    def end_batch(self) -> None:
        """On several ranks, all call this after each batch."""

    def complete(self) -> None:
        """On several ranks, all call this to bring the sums up to the last batch."""

    def means(self) -> dict[str, float]:
        """`samples`, and each value's mean. A value whose weights sum to zero has the mean NaN."""
        self._read()
        means = {name: total / weight if weight else math.nan for name, (total, weight) in self._sums.items()}
        return {"samples": self._samples, **means}

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return {"samples": self._samples, "sums": [[name, *sums] for name, sums in self._sums.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._samples = state["samples"]
        self._sums = {name: (total, weight) for name, total, weight in state["sums"]}

    def _read(self) -> None:
        unread, self._unread = self._unread, {}
        self._unread_batches = self._unread_samples = 0
        for name, terms in unread.items():
            self._count(name, totals_and_weights(name, terms))

    def _count(self, name: str, batches: Iterable[tuple[float, float]]) -> None:
        summed_total, summed_weight = self._sums.get(name, (0.0, 0.0))
        for total, weight in batches:
            summed_total += total
            summed_weight += weight
        self._sums[name] = (summed_total, summed_weight)


def detached(term: Term) -> Term:
    """A copy, since the values may be a parameter or a buffer, which is about to change."""
    values, repeats, weight = term
    return Term((values.detach() if values.requires_grad else values).clone(), repeats, weight)


def totals_and_weights(name: str, terms: Iterable[Term]) -> Iterator[tuple[float, float]]:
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
            stacked = torch.stack(cast(list[torch.Tensor], list(alike))).to("cpu", torch.float64)
            # Unlike torch's, NumPy's sum of a row does not depend on the other rows or on threads.
            with np.errstate(invalid="ignore", over="ignore"):
                sums = stacked.numpy().reshape(len(stacked), -1).sum(axis=1)
            yield from sums.tolist()


def _layout(number: Number) -> object:
    return (number.shape, number.dtype, number.device) if isinstance(number, torch.Tensor) else None
