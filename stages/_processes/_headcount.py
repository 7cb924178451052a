"""How many worker processes a loader has: as many as keep up with its loop, within cores and memory."""

import math
from collections import deque
from typing import NamedTuple

from ...pipeline._internal import Knob

_FIRST = 4
#: The seconds lost by having samples made elsewhere: for each, for each byte, and for each loop.
_TRIP, _TRIP_PER_BYTE, _START = 12e-6, 0.3e-9, 0.03
#: The training thread is given the work only on this much evidence.
_ENOUGH_SAMPLES = 2048
_SPARE = 1.5
#: What a worker is taken to need until one has been measured.
_LEAST_BYTES = 128 * 2**20


class _Work(NamedTuple):
    samples: int
    nbytes: int
    seconds: float


class Headcount:
    """With `fixed`, that is the count. `memory` is what all the workers together may take."""

    def __init__(self, fixed: int | None, cores: int, memory: int, *, at_least: int) -> None:
        self.is_fixed, self._cores, self._memory, self._at_least = fixed is not None, cores, memory, at_least
        self.worker_bytes = _LEAST_BYTES
        self.count = min(_FIRST, self.most) if fixed is None else fixed
        #: For the statistics, which count the training thread as one.
        self.knob = Knob("processes", max(1, self.count))
        self._recent = deque[_Work](maxlen=32)
        self._samples = 0

    @property
    def most(self) -> int:
        return max(1, min(self._cores, self._memory // max(self.worker_bytes, _LEAST_BYTES)))

    def set(self, count: int) -> None:
        self.count, self.knob.value = count, max(1, count)

    def observe(self, samples: int, nbytes: int, seconds: float, epoch: int) -> None:
        """Count one call, and move the work to or from the training thread. An `epoch` is so many samples."""
        self._recent.append(_Work(samples, nbytes, seconds))
        self._samples += samples
        if self.is_fixed or self._samples < min(_ENOUGH_SAMPLES, epoch):
            return
        samples, nbytes, seconds = map(sum, zip(*self._recent, strict=True))
        trip = samples * (_TRIP + _START / epoch) + nbytes * _TRIP_PER_BYTE
        if seconds < trip and not self._at_least:
            self.set(0)
        elif not self.count and seconds > 2 * trip:
            self.set(min(_FIRST, self.most))

    def keep_up_with(self, seconds_per_sample: float) -> None:
        """Have as many workers as a loop needs that takes so long over each sample."""
        if self.count and self._recent and not self.is_fixed:
            cost = sum(x.seconds for x in self._recent) / max(1, sum(x.samples for x in self._recent))
            self.set(max(1, min(self.most, math.ceil(_SPARE * cost / max(seconds_per_sample, 1e-9)))))
