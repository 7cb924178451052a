"""Dividing the training thread's time, and its GPU's, among compute and the kinds of waiting."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Protocol, Self, TypeVar

import torch

from ...pipeline._internal import tracing
from ...store._internal import Kind

T = TypeVar("T")

_TRACE_LABELS = {"ranks": "waiting for ranks", "checkpoints": "checkpoint"}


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


class Timing:
    """One watch's waits. Of nested waits, the outermost counts."""

    def __init__(self, device: DeviceClock | None) -> None:
        self.device = device
        #: By the host's clock.
        self.seconds = {"ranks": 0.0, "checkpoints": 0.0}
        #: The part of those that fell between two passes, when the loader's own clock stands still.
        self.between_passes = 0.0
        self._in_pass = False
        self._depth = 0
        self._kind: Kind = "ranks"
        self._since = 0.0
        self._traced: str | None = None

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
            self.seconds[self._kind] += waited
            if not self._in_pass:
                self.between_passes += waited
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
