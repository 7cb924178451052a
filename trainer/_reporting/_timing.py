"""When reports are due, and how the training thread's time and its GPU's divide into compute and waiting."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, Self, TypeVar

import torch

from ...pipeline import Statistics
from ...pipeline._internal import Waits, tracing, with_waits
from ...store._internal import Kind

T = TypeVar("T")

_TRACE_LABELS = {"ranks": "waiting for ranks", "checkpoints": "checkpoint"}
#: An interval is this share of the time that the call has run for, between the shortest and the longest.
_SHARE_OF_AGE = 0.05


class Event(Protocol):
    def record(self) -> None: ...

    def query(self) -> bool: ...

    def elapsed_time(self, later: Self, /) -> float: ...


class DeviceClock:
    """Times what the host marks by when the GPU gets there. Events are read only after they have happened.

    So a host that waits while the GPU still has work is not counted as waiting, and a GPU that waits for
    NCCL is, although its host has gone on.
    """

    def __init__(self, new_event: Callable[[], Event]) -> None:
        self._new_event = new_event
        self._marks: deque[tuple[Event, str | None]] = deque()
        self._spare: list[Event] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def mark(self, kind: str | None) -> None:
        """What is queued from now on is of this kind. None is not counted."""
        event = self._spare.pop() if self._spare else self._new_event()
        event.record()
        self._marks.append((event, kind))

    def read(self) -> None:
        """Add up the stretches that the GPU has finished."""
        marks = self._marks
        # A callback may have changed the stream, and then events need not happen in order.
        while len(marks) > 1 and marks[1][0].query() and marks[0][0].query():
            event, kind = marks.popleft()
            if kind is not None:
                self.seconds[kind] += max(0.0, event.elapsed_time(marks[0][0])) / 1000
            self._spare.append(event)


def device_clock(device: torch.device) -> DeviceClock | None:
    if device.type != "cuda":
        return None
    return DeviceClock(lambda: torch.cuda.Event(enable_timing=True))  # type: ignore[no-untyped-call]


class Clocks(NamedTuple):
    """What a reporter goes by. Times are seconds."""

    now: Callable[[], float] = time.monotonic
    of_device: Callable[[torch.device], DeviceClock | None] = device_clock
    shortest_interval: float = 1.0
    longest_interval: float = 60.0
    #: Away from a terminal, progress is a line this often.
    between_lines: float = 30.0

    def interval(self, began: float) -> float:
        """How long an interval lasts now, in a call that began then."""
        return min(self.longest_interval, max(self.shortest_interval, (self.now() - began) * _SHARE_OF_AGE))


class Totals(NamedTuple):
    """A loader's statistics and a `Timing`'s seconds at one moment."""

    statistics: Statistics
    on_host: Mapping[str, float]
    between_passes: float
    on_device: Mapping[str, float]

    def since(self, earlier: "Totals") -> Statistics:
        """The statistics of the interval between the two, with its waits."""
        statistics = self.statistics.since(earlier.statistics)
        paused = self.between_passes - earlier.between_passes
        seconds = _gained(earlier.on_device, self.on_device)
        if (measured := sum(seconds.values())) > 0:
            # The events lag behind the host, so it is their shares that are applied to the interval.
            scale = (statistics.stages["compute"].seconds + paused) / measured
            waits = Waits(*(scale * seconds.get(kind, 0.0) for kind in ("ranks", "checkpoints", "compute")))
        else:
            waits = Waits(**_gained(earlier.on_host, self.on_host))
        return with_waits(statistics, waits, while_paused=paused)


def _gained(earlier: Mapping[str, float], later: Mapping[str, float]) -> dict[str, float]:
    return {kind: seconds - earlier.get(kind, 0.0) for kind, seconds in later.items()}


class Timing:
    """One watch's waits. Of nested waits, the outermost counts."""

    def __init__(self, device: DeviceClock | None) -> None:
        self.device = device
        #: By the host's clock.
        self._seconds = {"ranks": 0.0, "checkpoints": 0.0}
        #: The part of those that fell between two passes, when the loader's own clock stands still.
        self._between_passes = 0.0
        self._in_pass = False
        self._depth = 0
        self._kind: Kind = "ranks"
        self._since = 0.0
        self._traced: str | None = None

    def beside(self, statistics: Statistics) -> Totals:
        on_device = {} if self.device is None else dict(self.device.seconds)
        return Totals(statistics, dict(self._seconds), self._between_passes, on_device)

    def set_in_pass(self, in_pass: bool) -> None:
        self._in_pass = in_pass
        if self.device is not None:
            self.device.mark("compute" if in_pass else None)

    def begin_wait(self, kind: Kind) -> None:
        self._depth += 1
        if self._depth == 1:
            self._kind, self._since = kind, time.perf_counter()
            if self.device is not None:
                self.device.mark(kind)
            if tracing.active:
                self._traced = tracing.turn(_TRACE_LABELS[kind])

    def end_wait(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            waited = time.perf_counter() - self._since
            self._seconds[self._kind] += waited
            if not self._in_pass:
                self._between_passes += waited
            if self.device is not None:
                self.device.mark("compute" if self._in_pass else None)
            if tracing.active:
                tracing.turn(self._traced)

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """The same batches. On a GPU, the time that it stands idle between two is its wait for data."""
        return batches if self.device is None else _marked(batches, self.device)


def _marked(batches: Iterator[T], device: DeviceClock) -> Iterator[T]:
    device.mark("data")
    for batch in batches:
        device.mark("compute")
        yield batch
        device.mark("data")
        device.read()
