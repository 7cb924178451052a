"""The limit on batches that were handed over, and that the device has yet to compute on."""

from collections import deque

from ._cuda import Event

#: So many batches may be queued however large they are, so that the device has work while the host waits.
_ALWAYS_QUEUED = 2


class Backlog:
    """A loop that never waits for the GPU runs ahead of it, and each batch it drops stays allocated until the
    GPU is done with it. Only past `limit` bytes of those does the loop wait, and only for the oldest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queued: deque[tuple[Event, int]] = deque()
        self._bytes = 0

    def add(self, computed: Event, nbytes: int) -> None:
        """Note a batch, with an event that follows the loop's work on it."""
        self._queued.append((computed, nbytes))
        self._bytes += nbytes
        while len(self._queued) > _ALWAYS_QUEUED:
            oldest, size = self._queued[0]
            if not oldest.query():  # type: ignore[no-untyped-call]
                if self._bytes <= self._limit:
                    return
                oldest.synchronize()
            self._queued.popleft()
            self._bytes -= size
