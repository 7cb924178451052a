"""How much of its time a Trio loop is at work.

Its thread's CPU time would not do: a loop that waits for the GIL or for a core has no time to spare either.
"""

import time

import trio


class _Idling(trio.abc.Instrument):
    def __init__(self) -> None:
        self.seconds = self._waiting_since = 0.0

    def before_io_wait(self, timeout: float) -> None:
        if timeout > 0:
            self._waiting_since = time.perf_counter()

    def after_io_wait(self, timeout: float) -> None:
        if timeout > 0:
            self.seconds += time.perf_counter() - self._waiting_since


_of_this_loop = trio.lowlevel.RunVar[_Idling | None]("loop time", None)


def seconds_at_work() -> float:
    """A clock that stands still while the current loop has nothing to do."""
    if (watch := _of_this_loop.get()) is None:
        _of_this_loop.set(watch := _Idling())
        trio.lowlevel.add_instrument(watch)
    return time.perf_counter() - watch.seconds
