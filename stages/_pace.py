"""How many batches travel in one parcel."""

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
        self._most = _MOST_BATCHES if grouping else 1
        self._most_bytes = min(_MOST_BYTES, memory // 32)
        self._wanted = {"read": 1, "transform": 1}

    def observe(self, stage: str, batches: int, seconds: float, nbytes: int) -> None:
        room = min(_MOST_SECONDS / max(seconds, 1e-6), self._most_bytes / max(nbytes, 1))
        # One call that the scheduler held up should not shrink the parcels by much.
        self._wanted[stage] = max(int(batches * room), min(batches, self._wanted[stage]) // 2)

    def batches_per_parcel(self) -> int:
        # Growing with what has been consumed keeps a short loop from reading far ahead.
        return max(1, min(self._most, self.consumed // 4, *self._wanted.values()))
