"""Timing while a run goes on. Any thread may read a meter."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ._latency import BUCKETS, bucket_of
from ._readings import StageStatistics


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


class Meter:
    """Divides a stage's time among its states. Workers that are not running are starved, or else blocked."""

    def __init__(self, name: str, workers: int, stopwatch: Stopwatch) -> None:
        self.name = name
        self.workers = workers
        self.running = 0
        self._stopwatch = stopwatch
        self._lock = threading.RLock()
        self._starving = True
        self._fill = (0.0, 0.0)
        self._settled = 0.0
        self._busy = self._starved = self._blocked = 0.0
        self._samples = self._bytes = 0
        self.cpu_seconds = 0.0
        self.facts: dict[str, Any] = {}
        self.gil_probes = 0.0
        #: The samples in the chunks that it has decoded.
        self.decoded = 0
        self._timed_cpu = 0.0
        self._sleeps = self._items = 0
        self._latencies = [0] * BUCKETS

    def record(self, started: float, ended: float) -> None:
        """Count one item's latency, by the run's clock."""
        self._latencies[bucket_of(ended - started)] += 1

    def set_workers(self, workers: int) -> None:
        self._settle()
        self.workers = workers

    def add_cpu(self, seconds: float, sleeps: int = 0) -> None:
        with self._lock:
            self.cpu_seconds += seconds
            # Prefetching between two epochs takes none of the time that the statistics divide by.
            if self._stopwatch.running:
                self._timed_cpu += seconds
                self._sleeps += sleeps

    def note(self, **facts: Any) -> None:
        """Keep the stage's latest facts for the verdict."""
        self.facts = self.facts | facts

    def add_running(self, change: int) -> None:
        self._settle()
        self.running += change

    def set_starving(self, starving: bool) -> None:
        if starving != self._starving:
            self._settle()
            self._starving = starving

    def set_fill(self, fill: float) -> None:
        # Summed by its changes alone, which is cheaper than settling: `read` adds the present fill's part.
        filled, before = self._fill
        self._fill = (filled + (before - fill) * self._stopwatch.read(), fill)

    def count(self, samples: int, nbytes: int) -> None:
        self._items += 1
        self._samples += samples
        self._bytes += nbytes

    def read(self) -> StageStatistics:
        with self._lock:
            filled, fill = self._fill
            self._settle()
            times = (self._busy, self._starved, self._blocked, filled + fill * self._settled, self._timed_cpu)
            clues = (tuple(self._latencies), self._sleeps, self.gil_probes, self.decoded)
            return StageStatistics(self.name, self.workers, self._samples, self._bytes, *times, *clues)

    def _settle(self) -> None:
        with self._lock:
            if (elapsed := self._stopwatch.read() - self._settled) <= 0:
                return
            self._settled += elapsed
            busy = elapsed if self.running >= self.workers else elapsed * (self.running / self.workers)
            self._busy += busy
            if self._starving:
                self._starved += elapsed - busy
            else:
                self._blocked += elapsed - busy


#: The stage that the current task works for, to which its calls on threads are charged.
current_meter: ContextVar[Meter | None] = ContextVar("current_meter", default=None)
