"""A thread that samples what no stage can see of itself: who has the GIL, and the queue for a core.

It sleeps for a moment, and the kernel counts that as one sleep. If it has to sleep again before it can go on,
the GIL was taken. Unlike the time that it is late by, that count does not rise on a crowded machine.
This needs Linux. Elsewhere there are no samples, and the verdict does without.
"""

import sys
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from ._meters import Meter

_SHORTEST_PAUSE = 0.02
#: The pause is this many times the CPU time of a sample, so sampling takes 0.25% of a core at most.
_THRIFT = 400
#: A thread's time in the queue is read once it has run this long since the last time.
_RUN_BETWEEN_READS = 0.05

if sys.platform == "linux":
    import resource

    def sleeps() -> int:
        """How often the calling thread has given up its core of its own accord."""
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
else:

    def sleeps() -> int:
        return 0


class StageThread(threading.Thread):
    #: The stage of its latest call.
    meter: Meter | None = None


class Sample(NamedTuple):
    seconds: float
    #: Each Python thread's CPU time since the sample before.
    cpu: Mapping[threading.Thread, float]
    #: Both are 0 if the GIL was free.
    gil_sleeps: int
    gil_wait: float
    #: How long one busy thread has run, and queued for a core, since it was last looked at.
    ran: float
    queued: float


class Watcher(Protocol):
    @property
    def active(self) -> bool: ...

    def take(self, sample: Sample) -> None: ...


_watchers = weakref.WeakValueDictionary[int, Watcher]()
_lock = threading.RLock()
_thread: threading.Thread | None = None


def watch(watcher: Watcher) -> None:
    """Give `watcher` samples for as long as it is active. The thread ends when nobody is."""
    global _thread
    _watchers[id(watcher)] = watcher
    with _lock:
        if sys.platform == "linux" and (_thread is None or not _thread.is_alive()):
            _thread = threading.Thread(target=_serve, name="headrace-probe", daemon=True)
            _thread.start()


def _active() -> list[Watcher]:
    return [watcher for ref in _watchers.valuerefs() if (watcher := ref()) and watcher.active]


def _serve() -> None:
    global _thread
    clocks, pause = _Clocks(), _SHORTEST_PAUSE
    clocks.advance()
    while True:
        cost, slept, due = time.thread_time(), sleeps(), time.perf_counter() + pause
        time.sleep(pause)
        late, extra = time.perf_counter() - due, max(0, sleeps() - slept - 1)
        _share(Sample(pause + late, clocks.advance(), extra, late if extra else 0.0, *clocks.queueing()))
        with _lock:
            if not _active():
                _thread = None
                return
        pause = max(_SHORTEST_PAUSE, 0.8 * pause + 0.2 * _THRIFT * (time.thread_time() - cost))


def _share(sample: Sample) -> None:
    for watcher in _active():
        watcher.take(sample)


class _Clocks:
    def __init__(self) -> None:
        self._cpu: dict[threading.Thread, float] = {}
        #: Each thread's seconds running and queueing when those were last read.
        self._scheduled: dict[threading.Thread, tuple[float, float]] = {}
        self._unread: dict[threading.Thread, float] = {}

    def advance(self) -> dict[threading.Thread, float]:
        """The CPU time of each thread that has run since the last call."""
        before, self._cpu = self._cpu, {}
        for thread in threading.enumerate():
            if thread.native_id is not None and thread is not _thread:
                with suppress(OSError):  # it has just ended
                    # The kernel's name for a thread's clock. `pthread_getcpuclockid` crashes on an ended one.
                    self._cpu[thread] = time.clock_gettime(~thread.native_id << 3 | 6)
        used = {thread: now - before.get(thread, now) for thread, now in self._cpu.items()}
        self._unread = {thread: self._unread.get(thread, 0.0) + more for thread, more in used.items()}
        return {thread: seconds for thread, seconds in used.items() if seconds > 0}

    def queueing(self) -> tuple[float, float]:
        """Only threads that compute are looked at: those that mostly wait are served out of turn."""
        thread = max(self._unread, key=self._unread.__getitem__, default=None)
        if thread is None or self._unread[thread] < _RUN_BETWEEN_READS:
            return 0.0, 0.0
        self._unread[thread] = 0.0
        try:
            ran, queued, _ = Path(f"/proc/self/task/{thread.native_id}/schedstat").read_bytes().split()
        except OSError:  # it has just ended, or the kernel keeps no such counts
            return 0.0, 0.0
        now = (int(ran) / 1e9, int(queued) / 1e9)
        before = self._scheduled.get(thread, now)
        self._scheduled = {x: times for x, times in self._scheduled.items() if x in self._cpu} | {thread: now}
        return now[0] - before[0], now[1] - before[1]
