"""Measuring a stage's calls, and applying what `_rule` makes of them.

There is no timer and no task. A call that ends moves the tuning on, so an idle pipeline costs nothing.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import trio
import trio.testing

from .._mailbox import Mailbox
from .._measuring._meters import Meter, Stopwatch
from ._collector import expect_calls
from ._rule import Bounds, State, Window, decide, fills_loop

_log = logging.getLogger("headrace.tuning")

#: A window lasts at least this long, and has at least two calls for each worker in use.
_SECONDS, _CALLS = 0.15, 6
#: A longer pause between two loops would make a window look slack.
_PAUSE = 0.05
#: A full garbage collection stops every thread for tenths of a second, which spoils a shorter window.
_SPOILT = 1.0
#: If no call ends for this many seconds, and this many usual latencies, the process was probably suspended.
_FROZEN, _FROZEN_LATENCIES = 0.3, 4


def loop_clock() -> Callable[[], float]:
    """The time for a knob. Each Trio loop's own clock has a random origin, so only a virtual one is used."""
    clock = trio.lowlevel.current_clock()
    return clock.current_time if isinstance(clock, trio.testing.MockClock) else time.perf_counter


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


class Tuning:
    """What a stage has learnt, for all its runs.

    Args:
        knobs: The calls that the stage makes. With no `width`, one knob, for the calls to its own work.
        automatic: Whether the prefetch may grow too. False if the user has set the stage by hand.
        width: The items to work on at once, for work that makes the knobs' calls and records them itself.
    """

    def __init__(
        self, knobs: Sequence[Knob], *, automatic: bool, width: Callable[[], int] | None = None
    ) -> None:
        self.knobs, self.automatic = knobs, automatic
        self.own = knobs[0] if width is None else None
        self._width = width
        #: The results that may wait, beyond the stage's `capacity`.
        self.prefetch = 0

    @property
    def calls(self) -> int:
        return max(knob.value for knob in self.knobs)

    def width(self) -> int:
        return self.knobs[0].value if self._width is None else self._width()


class Governor:
    """Keeps one run's stage to its `Tuning`."""

    def __init__(
        self, tuning: Tuning, capacity: int, meter: Meter, outbox: Mailbox, stopwatch: Stopwatch
    ) -> None:
        self._tuning, self._capacity = tuning, capacity
        self._meter, self._outbox, self._stopwatch = meter, outbox, stopwatch
        self._facts: dict[str, object] | None = None
        self._short_of_memory = False
        self._cpu = 0.0

    @contextmanager
    def governing(self) -> Iterator[None]:
        self.clock = loop_clock()
        self._paused = self._time_paused()
        # The lists are replaced and never changed, since other threads read them.
        for knob in self._tuning.knobs:
            knob.outlets = [*knob.outlets, self._outbox]
            knob.restart(self.clock())
        try:
            yield
        finally:
            expect_calls(self, 0)
            for knob in self._tuning.knobs:
                knob.outlets = [outlet for outlet in knob.outlets if outlet is not self._outbox]

    def record(self, seconds: float, samples: int) -> None:
        """Count an item that the stage has finished."""
        if (knob := self._tuning.own) is not None:
            knob.add_cpu(self._meter.cpu_seconds - self._cpu)
            self._cpu, now = self._meter.cpu_seconds, self.clock()
            knob.record(now - seconds, now, samples)

    def adjust(self) -> None:
        """Set the stage's workers and its mailbox's places for the next item."""
        tuning, outbox = self._tuning, self._outbox
        width = tuning.width()
        if tuning.automatic:
            self._skip_pause()
            if (lack := outbox.take_lack()) is not None:
                self._short_of_memory = lack == "bytes"
                if lack == "places" and tuning.prefetch < (most := max(4, 2 * width)):
                    tuning.prefetch = min(tuning.prefetch + width, most)
        outbox.places = width + self._capacity + tuning.prefetch
        if width != self._meter.workers:
            self._meter.set_workers(width)
        self._report()

    def _time_paused(self) -> float:
        return self.clock() - self._stopwatch.read()

    def _skip_pause(self) -> None:
        before, self._paused = self._paused, self._time_paused()
        if self._paused - before > _PAUSE:
            for knob in self._tuning.knobs:
                knob.restart(self.clock())

    def _report(self) -> None:
        ceiling = next((knob.ceiling for knob in self._tuning.knobs if knob.ceiling), None)
        facts: dict[str, object] = {
            "calls": (calls := self._tuning.calls),
            "ceiling": ceiling or ("memory" if self._short_of_memory else None),
            "fills_loop": any(knob.fills_loop for knob in self._tuning.knobs),
        }
        if facts != self._facts:
            self._facts = facts
            expect_calls(self, calls)
            self._meter.note(automatic=self._tuning.automatic, **facts)
