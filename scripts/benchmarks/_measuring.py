"""What the statistics cost on the fastest workload.

They have no off switch, and 1% is below a machine's noise. So each call into their files is timed, as a
profiler would, which gives their share of the CPU time. And in every other turn each call is made to last
many times as long, with the GIL held: the throughput that this loses, divided, is what they cost.
"""

import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from headrace.stages import Loader

from . import _fashion
from ._turns import run
from ._workload import Source

_FILES = tuple(f"pipeline/_measuring/_{name}.py" for name in ("meters", "compute", "probe"))
#: These run within other timed calls or on the probe's thread, where a wrapper would add to the time.
_INNER = ("read", "read_all", "add_cpu", "take", "advance", "queueing", "idling")
#: This thread is timed by its own clock.
_PROBE = "headrace-probe"
_WARM_UP, _ROUNDS, _REPEATS, _TARGET = 2.0, 20, 20, 0.01
#: A call that took longer than this has lost its core or the GIL on the way.
_INTERRUPTED = 200e-6


def _methods() -> Iterator[tuple[type, str]]:
    """Those through which the rest of the code enters the files."""
    for name, module in list(sys.modules.items()):
        if name.startswith("headrace.") and (module.__file__ or "").endswith(_FILES):
            for _, owner in inspect.getmembers(module, inspect.isclass):
                if owner.__module__ == name:
                    own = (key for key, value in vars(owner).items() if inspect.isfunction(value))
                    yield from ((owner, key) for key in list(own) if key[0] != "_" and key not in _INNER)


def _nothing(*args: Any, **options: Any) -> None:
    pass


@contextmanager
def _timed(owner: type, name: str, times: list[float], repeats: int) -> Iterator[None]:
    method: Callable[..., Any] = getattr(owner, name)
    clock = time.perf_counter

    def timed(*args: Any, **options: Any) -> Any:
        # The wrapper's own time is taken off, and that is longer the first time.
        for _ in range(2):
            first = clock()
            _nothing(*args, **options)
            started = clock()
        result = method(*args, **options)
        ended = clock()
        times.append(seconds := ended - started - (started - first))
        while seconds < _INTERRUPTED and clock() < ended + repeats * seconds:
            pass
        return result

    setattr(owner, name, timed)
    try:
        yield
    finally:
        setattr(owner, name, method)


def _total(times: list[float]) -> float:
    whole = [seconds for seconds in times if abs(seconds) < _INTERRUPTED]
    return float(np.mean(whole)) * len(times) if whole else 0.0


class _Turn(NamedTuple):
    seconds: float
    cpu: float
    #: The CPU time of the calls, and of the probe.
    calls: float
    probe: float


def _epoch(loader: Loader, repeats: int) -> _Turn:
    times: dict[tuple[type, str], list[float]] = {method: [] for method in _methods()}
    with ExitStack() as stack:
        for method, own in times.items():
            stack.enter_context(_timed(*method, own, repeats))
        probes, wall, cpu = _probe_seconds(), time.perf_counter(), time.process_time()
        for _ in loader:
            pass
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    probe = sum(seconds - probes.get(thread, 0.0) for thread, seconds in _probe_seconds().items())
    return _Turn(wall, cpu, sum(map(_total, times.values())), probe)


def cost_of_measuring(source: Source) -> str:
    if not any(_methods()):
        raise ValueError(f"no meter was found in {_FILES}, so there is nothing to time")
    turns: dict[int, list[_Turn]] = {0: [], _REPEATS: []}
    with _fashion.headrace_loader(source) as loader:
        run(loader, _nothing, _WARM_UP)
        for number in range(_ROUNDS):
            for repeats in sorted(turns, reverse=number % 2 == 1):
                turns[repeats].append(_epoch(loader, repeats))
    plain, slowed = turns.values()
    seconds, cpu, calls, probe = np.sum(plain, axis=0)
    lost = np.divide([turn.seconds for turn in slowed], [turn.seconds for turn in plain]) - 1
    low, cost, high = np.percentile(lost, [25, 50, 75]) / _REPEATS + probe / seconds
    return (
        f"Measuring costs {cost:.2%} of the loading workload's throughput (middle half {low:.2%} to "
        f"{high:.2%}; target {_TARGET:.0%}, {'met' if cost < _TARGET else 'missed'}), and takes "
        f"{(calls + probe) / cpu:.2%} of its CPU time."
    )


def _probe_seconds() -> dict[threading.Thread, float]:
    probes = (thread for thread in threading.enumerate() if thread.name == _PROBE)
    return {x: time.clock_gettime(time.pthread_getcpuclockid(x.ident)) for x in probes if x.ident}
