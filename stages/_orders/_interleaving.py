"""Which part of a mixture stands at each position, and how many samples that part has given before.

Each epoch gives each part a whole quota. A binary tree, halved by quota, deals out the epoch's positions.
At each node the left side gets one position, at random, in each of as many equal strata as it needs. So a
node is less than one sample off at any position, and a part only a few, however many parts there are.

It is all integer arithmetic. Saved loader states depend on its values: they must never change.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from ...store._internal import grouped
from .._data._columns import Indices
from .._data._random import derive_key, random_words

#: The fixed point's 1, and the golden ratio's fraction, whose multiples spread most evenly.
_ONE, _GOLDEN = 2**64, 0x9E3779B97F4A7C15
#: Up to here, floats estimate a product's quotient well enough for `_divide` to make it exact.
LONGEST_EPOCH = 2**53


class Interleaving:
    """Epochs of `size` positions without end, in which each part has its share."""

    def __init__(self, shares: Sequence[float], size: int, key: int) -> None:
        ends = [Fraction(0), *accumulate(map(Fraction, shares))]
        self._ends = [round(end / ends[-1] * size * _ONE) for end in ends]
        self._size, self._key = size, key

    def at(self, times: Indices) -> tuple[Indices, Indices]:
        """The part at each position, counted over all epochs, and how often that part has come before."""
        parts, counts = np.empty_like(times), np.empty_like(times)
        for epoch, rows in grouped(times // self._size):
            parts[rows], counts[rows] = self._descend(epoch, times[rows] % self._size, None)
        return parts, counts

    def counts(self, time: int) -> Indices:
        """How often each part has come before such a position."""
        (epoch, position), parts = divmod(time, self._size), np.arange(len(self._ends) - 1)
        return self._descend(epoch, np.full_like(parts, position), parts)[1]

    def _given(self, epochs: int) -> Indices:
        """Each part's samples in the first epochs.

        The parts' ends are rounded down after a shift, which moves on with each epoch. So a quota is less
        than one from its share, and the errors do not add up: a share of 0.1 samples comes every tenth epoch.
        """
        ends = [_sum_of_floors(epochs, _GOLDEN, end + _ONE // 2, _ONE) for end in self._ends]
        return np.array([end - start for start, end in pairwise(ends)], np.int64)

    def _descend(self, epoch: int, positions: Indices, goals: Indices | None) -> tuple[Indices, Indices]:
        """Follow each position to its own part, or else to its goal."""
        before = self._given(epoch)
        ends = np.append(0, (self._given(epoch + 1) - before).cumsum())
        # Each position's node has the parts from `lows` up to `highs`, and `places` is its place there.
        lows, highs, places = np.zeros_like(positions), np.full_like(positions, len(before)), positions.copy()
        while len(rows := np.flatnonzero((highs - lows > 1) & (ends[highs] > ends[lows]))):
            low, high, place = lows[rows], highs[rows], places[rows]
            middle = ends.searchsorted((ends[low] + ends[high] + 1) // 2).clip(low + 1, high - 1)
            quota, total = ends[middle] - ends[low], ends[high] - ends[low]
            stratum, rest = _divide(place, quota, total)
            offset = rest // quota.clip(1)
            length = offset - (rest - total) // quota.clip(1)
            words = random_words(random_words(derive_key(self._key, epoch), middle), stratum)
            chosen = np.where(quota, (words >> np.uint64(1)).astype(np.int64) % length, total)
            on_left = stratum + (chosen < offset)
            left = chosen == offset if goals is None else goals[rows] < middle
            lows[rows], highs[rows] = np.where(left, low, middle), np.where(left, middle, high)
            places[rows] = np.where(left, on_left, place - on_left)
        parts = lows if goals is None else goals
        return parts, before[parts] + places


def _divide(first: Indices, second: Indices, divisor: Indices) -> tuple[Indices, Indices]:
    """`divmod(first * second, divisor)`. The products may overflow, but their small difference is right."""
    estimate = (first * (second / divisor)).astype(np.int64)
    error, rest = np.divmod(first * second - estimate * divisor, divisor)
    return estimate + error, rest


def _sum_of_floors(count: int, slope: int, start: int, divisor: int) -> int:
    """The sum of `(start + slope * i) // divisor` over `range(count)`.

    These are the grid's points under a line. Counting them by rows swaps `slope` and `divisor`, as in
    Euclid's algorithm.
    """
    total = 0
    while count:
        total += slope // divisor * (count * (count - 1) // 2) + start // divisor * count
        slope %= divisor
        count, start = divmod(start % divisor + slope * count, divisor)
        slope, divisor = divisor, slope
    return total
