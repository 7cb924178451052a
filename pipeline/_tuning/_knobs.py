"""Measuring a stage's calls, and applying what `_rule` makes of them.

There is no timer and no task. A call that ends moves the tuning on, so an idle pipeline costs nothing.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable

import trio
import trio.testing

from .._mailbox import Mailbox
from ._rule import Bounds, State, Window, decide, fills_loop

_log = logging.getLogger("headrace.tuning")

#: A window lasts at least this long, and has at least two calls for each worker in use.
_SECONDS, _CALLS = 0.15, 6
#: A full garbage collection stops every thread for tenths of a second, which spoils a shorter window.
_SPOILT = 1.0
#: If no call ends for this many seconds, and this many usual latencies, the process was probably suspended.
_FROZEN, _FROZEN_LATENCIES = 0.3, 4


def loop_clock() -> Callable[[], float]:
    """The time for a knob. Each Trio loop's own clock has a random origin, so only a virtual one is used."""
    clock = trio.lowlevel.current_clock()
    return clock.current_time if isinstance(clock, trio.testing.MockClock) else time.perf_counter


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
    """A clock that stands still while the current loop has nothing to do.

    Its thread's CPU time would not do: a loop that waits for the GIL or for a core has no time to spare.
    """
    if (watch := _of_this_loop.get()) is None:
        _of_this_loop.set(watch := _Idling())
        trio.lowlevel.add_instrument(watch)
    return time.perf_counter() - watch.seconds


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


class Knob:
    """How many calls of one kind may be under way. It outlives runs, and any thread may use it.

    Without `bounds`, it stays as it is set, and `ceiling` says why if that was not by choice.
    """

    def __init__(
        self, name: str, value: int, bounds: Bounds | None = None, ceiling: str | None = None
    ) -> None:
        self.name, self.value, self.bounds = name, value, bounds
        self._state = State(value, ceiling)
        #: Where the results of these calls go, in the runs that are alive.
        self.outlets: list[Mailbox] = []
        self.fills_loop = False
        self._lock = threading.Lock()
        self._changed = self._opened = self._busy = self._cpu = 0.0
        self._calls = self._samples = self._waits = self._collections = 0
        self._open = False
        self._latest_end, self._frozen = 0.0, math.inf

    @property
    def ceiling(self) -> str | None:
        return self._state.ceiling

    @property
    def most(self) -> int:
        return self.value if self.bounds is None else self.bounds.most

    def restart(self, now: float) -> None:
        """Forget the window so far, and the calls under way."""
        self._changed, self._open = now, False

    def add_cpu(self, seconds: float) -> None:
        self._cpu += seconds

    def record(self, started: float, ended: float, samples: int) -> None:
        """Count a call that has ended."""
        # No lock, since threads would queue up on it. A count lost in a race is only a little noise.
        if self.bounds is None:
            return
        before, self._latest_end = self._latest_end, ended
        if ended - before > self._frozen and ended - started > self._frozen:
            # Only once in a row, since the calls may really have become that slow.
            self._frozen = math.inf
            self.restart(ended)
        if not self._open:
            if started >= self._changed:
                self._open_window(ended)
            return
        self._calls += 1
        self._samples += samples
        self._busy += ended - started
        seconds = ended - self._opened
        if seconds >= _SECONDS and self._calls >= max(_CALLS, 2 * min(self.value, self._busy / seconds)):
            self._close_window(ended, self.bounds)

    def _open_window(self, now: float) -> None:
        self._opened, self._waits = now, sum(outlet.waits for outlet in self.outlets)
        self._calls = self._samples = 0
        self._busy = self._cpu = 0.0
        self._collections = _full_collections()
        self._open = True

    def _close_window(self, now: float, bounds: Bounds) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._open or now - self._opened < _SECONDS:
                return  # another thread was first
            if _full_collections() != self._collections and now - self._opened < _SPOILT:
                self.restart(now)
                return
            window = Window(now - self._opened, self._samples, self._busy, self._cpu, self._awaited())
            self._frozen = max(_FROZEN, _FROZEN_LATENCIES * self._busy / max(1, self._calls))
            self._state, self.fills_loop = decide(self._state, window, bounds), fills_loop(window, bounds)
            if self._state.workers == self.value:
                self._open_window(now)
                return
            rate, workers = window.rate(self.value), self._state.workers
            _log.debug("%s: %.0f samples/s with %d at once; now %d", self.name, rate, self.value, workers)
            self.value = workers
            self.restart(now)
        finally:
            self._lock.release()

    def _awaited(self) -> bool:
        outlets = self.outlets
        # With no run, the calls are for someone who takes all there is, such as a store that preloads.
        if not outlets or any(outlet.awaited for outlet in outlets):
            return True
        return sum(outlet.waits for outlet in outlets) != self._waits
