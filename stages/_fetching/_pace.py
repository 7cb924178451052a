"""How many batches travel in one parcel."""

import math
from collections import deque

_MOST_BATCHES = 64
#: About a dozen parcels are in flight, so this sets the memory that a loader of small batches takes.
_MOST_BYTES = 8 * 2**20
#: Work that takes this long makes a hop's cost negligible, also if most of it is waiting for the GIL.
_MOST_SECONDS = 0.2
#: The work on one parcel that even a short loop may leave unused.
_SPARE_SECONDS = 0.01
#: A wait for a first parcel that costs less than the buffers for smaller ones would.
_COLD_SECONDS = 0.025


class Pace:
    """Grows parcels until the work on one dwarfs the hops between stages."""

    def __init__(self, *, grouping: bool, memory: int, on_workers: bool = False) -> None:
        self._on_workers = on_workers
        #: Batches that the loader has handed out.
        self.consumed = 0
        self.memory = memory
        #: Whether a store keeps all that is read, so that reading ahead wastes nothing.
        self.reads_are_kept = False
        self._most = _MOST_BATCHES if grouping else 1
        self._most_bytes = min(_MOST_BYTES, memory // 32)
        self._wanted = {"read": 1, "transform": 1}
        self._seconds_per_batch = {stage: deque[float](maxlen=4) for stage in self._wanted}
        self._bytes_per_batch = {stage: deque[float](maxlen=4) for stage in self._wanted}

    def observe(self, stage: str, batches: int, seconds: float, nbytes: int) -> None:
        # The scheduler may hold up all the calls under way, so the quickest of the last few counts.
        (recent := self._seconds_per_batch[stage]).append(seconds / batches)
        in_time = _MOST_SECONDS / max(min(recent.copy()), 1e-6)
        # An epoch's last batch may be far smaller than the next, so of sizes the largest counts.
        (sizes := self._bytes_per_batch[stage]).append(max(nbytes, 1) / batches)
        self._wanted[stage] = int(min(in_time, self._most_bytes / max(sizes.copy())))

    def batches_per_parcel(self) -> int:
        # Growing with what has been consumed keeps a short loop from reading far ahead. It goes in large
        # steps, since each new size needs new buffers, whose pages cost more than the work on them.
        earned = max(1, self.consumed // 4, self._head_start())
        earned = 4 ** ((earned.bit_length() - 1) // 2)
        return max(1, min(self._most, earned, *self._wanted.values()))

    def batches_from_cold(self, step: int, left: int) -> int:
        """The size of the parcel at `step`, with so many batches left, in an epoch that began cold.

        The loop waits for the first parcels, and with several workers for the slowest one's last.
        """
        seconds = sum(min(recent.copy(), default=0.0) for recent in self._seconds_per_batch.values())
        most = min(step // 2, left // 8) if self._on_workers else step // 2
        return min(self.batches_per_parcel(), max(1 + most, int(_COLD_SECONDS / max(seconds, 1e-6))))

    def _head_start(self) -> int:
        stages = ["transform"] if self.reads_are_kept else self._seconds_per_batch
        seconds = sum(min(self._seconds_per_batch[stage].copy(), default=math.inf) for stage in stages)
        spare = int(_SPARE_SECONDS / max(seconds, 1e-6))
        return spare if self.reads_are_kept else min(spare, self.consumed**2 // 4)
