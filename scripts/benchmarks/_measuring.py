"""What the statistics cost on the fastest workload. They have no off switch, so their calls are traced."""

import sys
import threading
import time
from collections import defaultdict
from statistics import median
from types import CodeType, FrameType
from typing import Any

from . import _fashion
from ._workload import Source

_FILES = tuple(f"pipeline/_{name}.py" for name in ("meters", "compute", "latency", "probe"))
#: This thread is timed by its own clock.
_PROBE = "headrace-probe"
_EPOCHS, _TARGET = 6, 0.01


class _Tracer:
    """Times each entry into some files' code until it returns, on any thread."""

    def __init__(self, files: tuple[str, ...]) -> None:
        self.on = True
        #: The seconds of each entry, by its function and the number of Python calls within it.
        self.entries: defaultdict[tuple[CodeType, int], list[float]] = defaultdict(list)
        self._files = files
        self._inside: dict[int, list[float]] = {}

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self.on:
            sys.settrace(None)
        elif entry := self._inside.get(threading.get_ident()):
            entry[0] += 1
        elif frame.f_code.co_filename.endswith(self._files) and threading.current_thread().name != _PROBE:
            frame.f_trace_lines = False
            entry = self._inside[threading.get_ident()] = [0, 0.0]
            entry[1] = time.perf_counter()
            return self._on_return
        return None

    def _on_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        now = time.perf_counter()
        if event == "return":
            calls, started = self._inside.pop(threading.get_ident())
            self.entries[frame.f_code, int(calls)].append(now - started)
        return self._on_return

    def seconds(self, per_entry: float, per_call: float) -> float:
        """Less the tracer's own time. Medians leave out the entries in which a thread lost its turn."""
        return sum(
            len(times) * max(0.0, median(times) - per_entry - calls * per_call)
            for (_, calls), times in list(self.entries.items())
        )


def _tracers_own_time() -> tuple[float, float]:
    def empty() -> None:
        pass

    def outer() -> None:
        empty()

    tracer = _Tracer((__file__,))
    sys.settrace(tracer.on_call)
    for _ in range(1000):
        empty()
        outer()
    sys.settrace(None)
    alone, nested = (median(tracer.entries[key]) for key in [(empty.__code__, 0), (outer.__code__, 1)])
    return alone, nested - alone


def cost_of_measuring(source: Source) -> str:
    """An upper bound, since traced code runs slower. Call this before any loader has run."""
    own_time, tracer, loader = _tracers_own_time(), _Tracer(_FILES), _fashion.headrace_loader(source)
    probes: dict[threading.Thread, float] = {}

    def epochs(count: int) -> tuple[float, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(count):
            for _ in loader:
                pass
            probes.update(_probe_seconds())
        return time.perf_counter() - wall, time.process_time() - cpu

    threading.settrace(tracer.on_call)
    sys.settrace(tracer.on_call)
    with loader:
        epochs(1)
        tracer.entries.clear()
        epochs(_EPOCHS)
        meters, tracer.on = tracer.seconds(*own_time), False
        threading.settrace(None)
        epochs(1)
        before = dict(probes)
        wall, cpu = epochs(_EPOCHS)
        probe = sum(probes.values()) - sum(before.values())
    share = (meters + probe) / min(wall, cpu)
    outcome = "met" if share < _TARGET else "not shown by this bound"
    return (
        f"Measuring takes at most {share:.2%} of the loading workload's time (target {_TARGET:.0%}, "
        f"{outcome}): {1000 * meters:.1f} ms of CPU in the meters and "
        f"{1000 * probe:.1f} ms in the probe, in {wall:.2f} s of wall time and {cpu:.2f} s of CPU."
    )


def _probe_seconds() -> dict[threading.Thread, float]:
    probes = (thread for thread in threading.enumerate() if thread.name == _PROBE)
    return {x: time.clock_gettime(time.pthread_getcpuclockid(x.ident)) for x in probes if x.ident}
