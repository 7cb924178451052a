"""Exact means of the values that steps return."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from ._values import Number, Term

#: Reading a tensor makes the host wait for the device, so this many batches are read at once.
_BATCHES_PER_READ = 256


class Metrics:
    """Totals and weights in float64. Batches are added in order, so when they are read changes no bit."""

    def __init__(self) -> None:
        self._samples = 0
        self._sums: dict[str, tuple[float, float]] = {}
        self._unread: dict[str, list[Term]] = {}
        self._unread_batches = 0

    def add(self, terms: Mapping[str, Term], samples: int) -> None:
        self._samples += samples
        for name, (values, repeats, weight) in terms.items():
            # The sum is also a copy: the values may be a parameter or a buffer, which is about to change.
            total = values.detach().sum(dtype=torch.float64)
            self._unread.setdefault(name, []).append(Term(total, repeats, weight))
        self._unread_batches += 1
        if self._unread_batches >= _BATCHES_PER_READ:
            self._read()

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
        unread, self._unread, self._unread_batches = self._unread, {}, 0
        for name, terms in unread.items():
            summed_total, summed_weight = self._sums.get(name, (0.0, 0.0))
            totals, repeats, weights = zip(*terms, strict=True)
            for total, times, weight in zip(_floats(totals), repeats, _floats(weights), strict=True):
                if not weight >= 0:
                    raise ValueError(
                        f"step returned {name!r} as a Mean of weight {weight}, which has no meaning. "
                        "A weight counts something: make it zero or more."
                    )
                if weight:
                    summed_total += total * times
                    summed_weight += weight
            self._sums[name] = (summed_total, summed_weight)


def _floats(numbers: Sequence[Number]) -> list[float]:
    devices = {getattr(number, "device", None) for number in numbers}
    if len(devices) == 1 and None not in devices:
        return torch.stack(cast(tuple[torch.Tensor, ...], numbers)).tolist()
    return [float(number) for number in numbers]
