"""The clocks: when reports are due, and how far a GPU has come."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.cuda import Event

#: An interval is this share of the time that the call has run for, between the shortest and the longest.
_SHARE_OF_AGE = 0.05


class DeviceClock:
    """Times what the host marks by when the GPU gets there. Events are read only after they have happened.

    So a host that waits while the GPU still has work is not counted as waiting, and a GPU that waits for
    NCCL is, although its host has gone on.
    """

    def __init__(self, new_event: Callable[[], Event]) -> None:
        self._new_event = new_event
        self._marks: deque[tuple[Event, Any]] = deque()
        self._spare: list[Event] = []
        self.seconds: defaultdict[Any, float] = defaultdict(float)

    def mark(self, kind: object) -> None:
        """What is queued from now on is of this kind."""
        event = self._spare.pop() if self._spare else self._new_event()
        event.record()
        self._marks.append((event, kind))

    def read(self) -> None:
        """Add up the stretches that the GPU has finished."""
        marks = self._marks
        # A callback may have changed the stream, and then events need not happen in order.
        while len(marks) > 1 and marks[1][0].query() and marks[0][0].query():  # type: ignore[no-untyped-call]
            event, kind = marks.popleft()
            self.seconds[kind] += max(0.0, event.elapsed_time(marks[0][0])) / 1000
            self._spare.append(event)


def device_clock(device: torch.device) -> DeviceClock | None:
    if device.type != "cuda":
        return None
    return DeviceClock(lambda: Event(enable_timing=True))  # type: ignore[no-untyped-call]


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
