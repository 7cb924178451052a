"""Which of a reader's rows follow each other in time."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ._columns import Array, Indices

#: A step this many times the usual one, or as far below it, is a gap. Months differ by less.
_TOLERANCE = 0.5
#: In a scale, in place of single coordinates that differ among the rows.
_SEVERAL = "\n?"


class Series(NamedTuple):
    #: The rows that do not follow the one before them, in rising order.
    breaks: Indices = np.empty(0, np.int64)
    #: Each row's time as a float, where that is known.
    times: Array | None = None
    #: The calendar or unit of the times, and then a line for each single coordinate, such as `member=3`.
    scale: str = ""

    @property
    def unit(self) -> str:
        """Only times that have the same one can be compared."""
        return self.scale.partition("\n")[0]

    def with_gaps(self) -> "Series":
        """With a break wherever time makes another step than the usual one, stands still or turns back."""
        if self.times is None:
            return self
        steps = np.diff(self.times)
        if (steps < 0).sum() > len(steps) / 2:  # The newest row is the first.
            steps = -steps
        # Not the median, since gaps may be the majority, nor the least, which one stray row would set.
        usual = np.quantile(steps[steps > 0], 0.1, method="lower") if (steps > 0).any() else np.nan
        if (steps == 0).sum() > len(steps) / 2:  # Several stations take turns, so no row follows another.
            usual = np.nan
        is_usual = abs(steps - usual) < _TOLERANCE * usual
        return self._replace(breaks=np.union1d(self.breaks, np.flatnonzero(~is_usual) + 1))

    def unshown(self) -> Indices:
        """The breaks that the times do not show."""
        return np.setdiff1d(self.breaks, Series(times=self.times).with_gaps().breaks)

    def between(self, start: int, stop: int) -> "Series":
        breaks = self.breaks[(start < self.breaks) & (self.breaks < stop)] - start
        return Series(breaks, None if self.times is None else self.times[start:stop], self.scale)

    def at(self, rows: Indices) -> "Series":
        """Of these rows. Taking every nth makes no gap, and leaving some out does."""
        breaks = np.flatnonzero(np.diff(self.breaks.searchsorted(rows, "right"))) + 1
        return Series(breaks, None if self.times is None else self.times[rows], self.scale).with_gaps()


def in_turn(parts: Sequence[Series], lengths: Sequence[int]) -> Series:
    """Of several readers' rows. Only their times can show that one goes on where another ends."""
    parts = [part for part, length in zip(parts, lengths, strict=True) if length]
    if not parts:
        return Series()
    starts = np.cumsum([0, *filter(None, lengths)], dtype=np.int64)[:-1]
    breaks = np.concatenate([part.breaks + start for part, start in zip(parts, starts, strict=True)])
    times = [part.times for part in parts if part.times is not None and part.unit == parts[0].unit]
    if len(times) < len(parts):
        return Series(np.union1d(breaks, starts[1:]))
    parallel = _are_parallel(times)
    ends = [parallel or x.scale != y.scale or x.scale.endswith(_SEVERAL) for x, y in pairwise(parts)]
    scale = parts[0].scale if len({part.scale for part in parts}) == 1 else parts[0].unit + _SEVERAL
    return Series(np.union1d(breaks, starts[1:][ends]), np.concatenate(times), scale).with_gaps()


def check_same_times(parts: Sequence[Series]) -> None:
    """To a hundredth of a step, since each file rounds its times in its own way."""
    first: dict[str, Array] = {}
    for part in parts:
        if (times := part.times) is not None:
            steps = abs(np.diff(times))
            tolerance = steps[steps > 0].min() / 100 if (steps > 0).any() else 0
            if (unlike := abs(times - first.setdefault(part.unit, times)) > tolerance).any():
                raise ValueError(
                    f"the merged readers have different times in row {unlike.argmax():,}, so their fields "
                    "would not be of one moment. Align them with xarray, or take later rows with windows. "
                    "To pair the rows as they are, open one with coordinates=False."
                )


def _are_parallel(times: Sequence[Array]) -> bool:
    """Whether two begin together, as an ensemble's members do. Which continues which is then unknown."""
    return len({float(each[0]) for each in times}) < len(times)
