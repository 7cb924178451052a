"""The meter of the loop that takes a run's results. It also keeps what concerns the run as a whole."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from . import _probe as probe
from . import _trace
from ._meters import Meter, Stopwatch, advanced
from ._readings import COMPUTE, Reading, Usage, bucket_of, plus


class ComputeMeter(Meter):
    """Running, except while the loop waits for a result. A *turn* is the time between two waits."""

    def __init__(self, stopwatch: Stopwatch, stages: Sequence[Meter]) -> None:
        super().__init__(COMPUTE, 1, stopwatch)
        self.stages = stages
        self.running, self._times = 1, (0.0, 0.0, 0.0, 0.0, 1.0, True)
        self.finished = self.watched = False
        #: How many samples to take in quick succession, so that a short run gets a verdict too.
        self.hurry = 0
        #: The reading after the first result, which has paid for opening files, spawning and compiling.
        self.warm_up: Reading | None = None
        self._thread = threading.current_thread()
        self._busy_when_read = 0.0
        self._thread_use = (time.thread_time(), probe.sleeps())
        self._turns = self._items = self._batches = 0
        self._probed = Usage()

    @property
    def active(self) -> bool:
        return self._stopwatch.running and not self.finished

    def add_running(self, change: int) -> None:
        """Called on the loop's own thread: with -1 when it starts to wait, and +1 when it goes on."""
        if _trace.active:
            _trace.turn("waiting for data" if change < 0 else "compute")
        self.running += change
        before = self._times
        self._times = advanced(before, self._stopwatch.read(), float(self.running > 0), True)
        if change < 0:
            self._end_turn(began=before[0])

    def count(self, samples: int, nbytes: int) -> None:
        """Count an item that the loop has taken."""
        self._items += 1
        self._samples += samples
        self._bytes += nbytes

    def _end_turn(self, began: float) -> None:
        self._turns += 1
        now, busy = self._times[:2]
        if busy - self._busy_when_read >= probe.READ_EVERY:
            self._read_thread(busy)
        if batches := self._items - self._batches:
            self._batches += batches
            self._latencies[bucket_of((now - began) / batches)] += batches
            self.warm_up = self.warm_up or self.read_all()
        if not self.watched:
            probe.watch(self)

    def finish(self) -> None:
        self.finished = True
        probe.end_if_unwatched()

    def _read_thread(self, busy: float) -> None:
        (cpu, sleeps), self._thread_use = self._thread_use, (time.thread_time(), probe.sleeps())
        thread, self._thread = self._thread, threading.current_thread()
        if thread is self._thread:
            # The thread may have done other work too: in a pause, or as the Trio loop.
            cpu = min(self._thread_use[0] - cpu, busy - self._busy_when_read)
            # The wait before each turn is a sleep of its own.
            self.add_cpu(cpu, max(0, self._thread_use[1] - sleeps - self._turns))
        self._busy_when_read, self._turns = busy, 0

    def take(self, sample: probe.Sample) -> None:
        self.hurry -= 1
        self._probed = plus(self._probed, sample.usage)
        if sample.usage.gil_sleeps:
            self._share_out_gil(sample)

    def _share_out_gil(self, sample: probe.Sample) -> None:
        """Only a thread that runs can have the GIL, so each stage is as likely to as it used the CPU."""
        used: defaultdict[Meter | None, float] = defaultdict(float)
        for thread, cpu in sample.cpu.items():
            meter = thread.meter if isinstance(thread, probe.StageThread) else None
            used[self if thread is self._thread else meter] += cpu
        # A stage cannot have it on more than one thread at a time.
        likely = {meter: min(cpu, sample.seconds) for meter, cpu in used.items()}
        for meter, weight in likely.items():
            if meter is not None and (meter is self or meter in self.stages):
                meter.gil_probes += weight / sum(likely.values())

    def read_all(self) -> Reading:
        assert self._stopwatch.cpu is not None
        usage = self._probed._replace(cpu_seconds=self._stopwatch.cpu.read(), batches=self._batches)
        stages = {meter.name: meter.read() for meter in (*self.stages, self)}
        return Reading(stages, usage, {meter.name: meter.facts for meter in self.stages})
