"""A thread that samples what no stage can see of itself: who has the GIL, and the queue for a core.

It sleeps for a moment, and the kernel counts that as one sleep. If it has to sleep again before it can go on,
the GIL was taken. Unlike the time that it is late by, that count does not rise on a crowded machine.
This needs Linux. Elsewhere there are no samples, and the verdict does without.
"""

import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Protocol

from ._meters import Meter
from ._readings import Usage

#: Asking the kernel is dear, so a thread reads its own sleeps only after this many seconds of work.
READ_EVERY = 0.05
_SHORTEST_PAUSE = 0.02
#: The pause is this many times the CPU time of a sample, so sampling takes 0.15% of a core.
_THRIFT = 650
#: Where some thread had to be forced off the GIL, the verdict needs more samples, so some come sooner.
_EAGER_SAMPLES, _EAGER_THRIFT = 8, 130
#: A thread's time in the queue is read once it has run this long since the last time.
_RUN_BETWEEN_READS = 0.05
#: The kernel counts idle time in hundredths of a second.
_IDLE_SPAN = 0.5
_LOOP_THREAD = "headrace-loop"

if sys.platform == "linux":
    import resource

    def sleeps() -> int:
        """How often the calling thread has given up its core of its own accord."""
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
else:

    def sleeps() -> int:
        return 0


class ThreadUse:
    """Charges the calling thread's use, since this was made or last charged, to a stage."""

    def __init__(self) -> None:
        self._cpu, self._sleeps, self._read_at = time.thread_time(), sleeps(), time.perf_counter()
        self._calls = 0

    def charge(self, meter: Meter | None) -> None:
        before, self._cpu, slept = self._cpu, time.thread_time(), 0
        self._calls += 1
        if (now := time.perf_counter()) - self._read_at >= READ_EVERY:
            earlier, self._sleeps = self._sleeps, sleeps()
            # The wait for each call is a sleep of its own.
            slept, self._calls, self._read_at = max(0, self._sleeps - earlier - self._calls), 0, now
        if meter is not None:
            meter.add_cpu(self._cpu - before, slept)


class StageThread(threading.Thread):
    #: The stage of its latest call.
    meter: Meter | None = None


class Sample(NamedTuple):
    seconds: float
    #: Each Python thread's CPU time since the sample before.
    cpu: Mapping[threading.Thread, float]
    #: What it adds to the counts. Most samples have no time in the queue and no idle time.
    usage: Usage


class Watcher(Protocol):
    #: Whether it is among those that get samples. One that is not active is dropped.
    watched: bool
    #: Above 0, it wants samples at the shortest pause.
    hurry: int

    @property
    def active(self) -> bool: ...

    def take(self, sample: Sample) -> None: ...


_watchers: list[Watcher] = []
_lock = threading.RLock()
_thread: threading.Thread | None = None
#: Set when that thread is to end.
_ending = threading.Event()


def watch(watcher: Watcher) -> None:
    """Give `watcher` samples for as long as it is active. The thread ends when nobody is."""
    global _thread, _ending
    with _lock:
        if sys.platform != "linux" or not watcher.active:
            return
        watcher.watched = True
        _watchers.append(watcher)
        if _thread is None or _ending.is_set() or not _thread.is_alive():
            _ending = threading.Event()
            _thread = threading.Thread(target=_serve, args=(_ending,), name="headrace-probe", daemon=True)
            _thread.start()


def end_if_unwatched() -> None:
    """Wait for the thread to end if nobody is active, so that a finished loop leaves no thread behind."""
    with _lock:
        thread = None if _still_watching() else _thread
    if thread is not None:
        thread.join()


def _still_watching() -> list[Watcher]:
    with _lock:
        for watcher in _watchers:
            watcher.watched = watcher.active
        _watchers[:] = [watcher for watcher in _watchers if watcher.watched]
        if not _watchers:
            _ending.set()
        return list(_watchers)


def _serve(ending: threading.Event) -> None:
    clocks, cores = _Clocks(), _Cores()
    clocks.advance()
    pause, cost, eager = _SHORTEST_PAUSE, 0.0, 0
    cpu = time.thread_time()
    while True:
        slept, due = sleeps(), time.perf_counter() + pause
        if ending.wait(pause):
            return
        late, extra = time.perf_counter() - due, max(0, sleeps() - slept - 1)
        if not (watchers := _still_watching()):
            return
        used = clocks.advance()
        (ran, queued), (idle, watched) = clocks.queueing(), cores.idling()
        usage = Usage(
            loop_seconds=sum(seconds for thread, seconds in used.items() if _LOOP_THREAD in thread.name),
            ran_seconds=ran,
            queued_seconds=queued,
            idle_seconds=idle,
            watched_seconds=watched,
            probes=1,
            gil_wait_seconds=late if extra else 0.0,
            gil_sleeps=extra,
        )
        for watcher in watchers:
            watcher.take(Sample(pause + late, used, usage))
        before, cpu = cpu, time.thread_time()
        cost += 0.2 * (cpu - before - cost)
        eager = _EAGER_SAMPLES if extra and late >= sys.getswitchinterval() else eager - 1
        thrift = 0 if any(x.hurry > 0 for x in watchers) else _EAGER_THRIFT if eager > 0 else _THRIFT
        pause = max(_SHORTEST_PAUSE, thrift * cost)


def _read(path: str) -> bytes:
    """Nothing, if the thread has just ended or the kernel keeps no such counts."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            return file.readall()
    except OSError:
        return b""


class _Cores:
    def __init__(self) -> None:
        self._read_at = 0.0
        self._idle: float | None = None

    def idling(self) -> tuple[float, float]:
        """How long the process's cores have stood idle, all together, and in how many seconds."""
        if (span := time.perf_counter() - self._read_at) < _IDLE_SPAN:
            return 0.0, 0.0
        self._read_at += span
        own = {b"cpu%d" % core for core in os.sched_getaffinity(0)}
        rows = [line.split(maxsplit=6) for line in _read("/proc/stat").splitlines()]
        # A core that waits for a disk is free too.
        ticks = [int(row[4]) + int(row[5]) for row in rows if row and row[0] in own]
        if len(ticks) != len(own):  # a container may number its cores anew
            return 0.0, 0.0
        before, self._idle = self._idle, sum(ticks) / os.sysconf("SC_CLK_TCK")
        return (0.0, 0.0) if before is None else (max(0.0, self._idle - before), span)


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
        """How long one busy thread has run, and queued for a core, since it was last looked at.

        Only threads that compute are looked at: those that mostly wait are served out of turn.
        """
        thread = max(self._unread, key=self._unread.__getitem__, default=None)
        if thread is None or self._unread[thread] < _RUN_BETWEEN_READS:
            return 0.0, 0.0
        self._unread[thread] = 0.0
        if not (counts := _read(f"/proc/self/task/{thread.native_id}/schedstat").split()):
            return 0.0, 0.0
        now = (int(counts[0]) / 1e9, int(counts[1]) / 1e9)
        before = self._scheduled.get(thread, now)
        self._scheduled = {x: times for x, times in self._scheduled.items() if x in self._cpu} | {thread: now}
        return now[0] - before[0], now[1] - before[1]
