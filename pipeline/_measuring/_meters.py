"""Timing while a run goes on. Any thread may read a meter."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ._readings import BUCKETS, Clues, StageStatistics, bucket_of


class Stopwatch:
    """Time that passes only while a loop is consuming the run, and so not between two epochs."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # The seconds before the latest start, and that start's time: one tuple, so that they change together.
        self._state: tuple[float, float | None] = (0.0, clock())
        #: The process's CPU time over the same stretches.
        self.cpu = None if clock is time.process_time else Stopwatch(time.process_time)

    @property
    def running(self) -> bool:
        return self._state[1] is not None

    def read(self) -> float:
        before, started = self._state
        return before if started is None else before + self._clock() - started

    def pause(self) -> None:
        self._state = (self.read(), None)
        if self.cpu:
            self.cpu.pause()

    def resume(self) -> None:
        self._state = (self.read(), self._clock())
        if self.cpu:
            self.cpu.resume()


#: When a state began; the seconds busy, starved and blocked until then; and the state itself, which is the
#: share of the workers that run, and whether the others starve.
Times = tuple[float, float, float, float, float, bool]


def advanced(times: Times, now: float, share: float, starving: bool) -> Times:
    """The times when a new state begins."""
    then, busy, starved, blocked, ran, was_starving = times
    worked = (now - then) * ran
    if was_starving:
        return now, busy + worked, starved + (now - then - worked), blocked, share, starving
    return now, busy + worked, starved, blocked + (now - then - worked), share, starving


class Meter:
    """Divides a stage's time among its states. Workers that are not running are starved, or else blocked.

    One thread at a time changes the state. It does so with cold caches, where each call and each lock costs
    microseconds, so it only replaces a tuple, and `read` does the rest.
    """

    def __init__(self, name: str, workers: int, stopwatch: Stopwatch) -> None:
        self.name = name
        #: The items that it may work on at once.
        self.workers = workers
        self.running = 0
        self.cpu_seconds = 0.0
        self.facts: dict[str, Any] = {}
        self.gil_probes = 0.0
        #: The samples in the chunks that it has decoded.
        self.decoded = 0
        self._stopwatch = stopwatch
        self._lock = threading.RLock()
        self._times: Times = (0.0, 0.0, 0.0, 0.0, 0.0, True)
        self._fill = (0.0, 0.0)
        self._reported = (0.0, 0.0, 0.0, 0.0)
        self._samples = self._bytes = self._sleeps = 0
        self._timed_cpu = self._in_turn = 0.0
        self._latencies = [0] * BUCKETS

    def record(self, seconds: float, samples: int, nbytes: int) -> None:
        """Count an item that took so long."""
        self._latencies[bucket_of(seconds)] += 1
        self._samples += samples
        self._bytes += nbytes

    def set_workers(self, workers: int) -> None:
        self.workers = workers
        self.add_running(0)

    def add_cpu(self, seconds: float, sleeps: int = 0) -> None:
        with self._lock:
            self.cpu_seconds += seconds
            # Prefetching between two epochs takes none of the time that the statistics divide by.
            if self._stopwatch.running:
                self._timed_cpu += seconds
                self._sleeps += sleeps

    def add_turn(self, seconds: float) -> None:
        """Count a call that has had the process's turn for so long."""
        if self._stopwatch.running:
            self._in_turn += seconds
            self.note(turn_share=self._in_turn / max(self._stopwatch.read(), self._in_turn, 1e-9))

    def note(self, **facts: Any) -> None:
        """Keep the stage's latest facts for the verdict."""
        self.facts = self.facts | facts

    def add_running(self, change: int) -> None:
        self.running = running = self.running + change
        share = 1.0 if running >= self.workers else running / self.workers
        self._times = advanced(self._times, self._stopwatch.read(), share, self._times[5])

    def set_starving(self, starving: bool) -> None:
        if starving != (times := self._times)[5]:
            self._times = advanced(times, self._stopwatch.read(), times[4], starving)

    def set_fill(self, fill: float) -> None:
        # Summed by its changes alone: `read` adds the present fill's part.
        filled, before = self._fill
        self._fill = (filled + (before - fill) * self._stopwatch.read(), fill)

    def read(self) -> StageStatistics:
        with self._lock:
            times, (filled, fill) = self._times, self._fill
            now, *seconds, _, _ = advanced(times, self._stopwatch.read(), 0.0, True)
            # A change may have been under way at the last reading, and counts must never shrink.
            busy, starved, blocked, filled = map(max, self._reported, (*seconds, filled + fill * now))
            self._reported = (busy, starved, blocked, filled)
            # Several of a reader's calls may serve one item, and it is the calls that its user sets.
            workers = self.facts.get("calls", self.workers)
            counts = (self._samples, self._bytes, *self._reported, self._timed_cpu)
            clues = Clues(self._sleeps, self.gil_probes, self.decoded)
            return StageStatistics(self.name, workers, *counts, tuple(self._latencies), clues)


#: The stage that the current task works for, to which its calls on threads are charged.
current_meter: ContextVar[Meter | None] = ContextVar("current_meter", default=None)
