"""How many batches travel in one parcel."""

import math

_MOST_BATCHES = 64
#: About a dozen parcels are in flight, so this sets the memory that a loader of small batches takes.
_MOST_BYTES = 8 * 2**20
#: Work that takes this long makes a hop's cost negligible, also if most of it is waiting for the GIL.
_MOST_SECONDS = 0.1


class Pace:
    """Grows parcels until the work on one dwarfs the hops between stages."""

    def __init__(self, *, grouping: bool, memory: int) -> None:
        #: Batches that the loader has handed out.
        self.consumed = 0
        self.memory = memory
        self._most = _MOST_BATCHES if grouping else 1
        self._most_bytes = min(_MOST_BYTES, memory // 32)
        self._wanted = {"read": 1, "transform": 1}
        self._seconds_per_batch: dict[str, float] = {}

    def observe(self, stage: str, batches: int, seconds: float, nbytes: int) -> None:
        # One call that the scheduler held up says nothing, so the quicker of the last two counts.
        each, before = seconds / batches, self._seconds_per_batch.get(stage, math.inf)
        self._seconds_per_batch[stage] = each
        in_time = _MOST_SECONDS / max(min(each, before), 1e-6)
        self._wanted[stage] = int(min(in_time, batches * self._most_bytes / max(nbytes, 1)))

    def batches_per_parcel(self) -> int:
        # Growing with what has been consumed keeps a short loop from reading far ahead. It goes in large
        # steps, since each new size needs new buffers, whose pages cost more than the work on them.
        earned = 4 ** ((max(1, self.consumed // 4).bit_length() - 1) // 2)
        return max(1, min(self._most, earned, *self._wanted.values()))
