"""Keeping a stage's workers and prefetch to what its knobs have found."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .._mailbox import Mailbox
from .._measuring._meters import Meter, Stopwatch
from ._collector import expect_calls
from ._knobs import Knob, loop_clock

#: A longer pause between two loops would make a window look slack.
_PAUSE = 0.05


class Tuning:
    """What a stage has learnt, for all its runs.

    Args:
        knobs: The calls that the stage makes. With no `width`, one knob, for the calls to its own work.
        automatic: Whether the prefetch may grow too. False if the user has set the stage by hand.
        width: The items to work on at once, for work that makes the knobs' calls and records them itself.
    """

    def __init__(
        self, knobs: Sequence[Knob], *, automatic: bool, width: Callable[[], int] | None = None
    ) -> None:
        self.knobs, self.automatic = knobs, automatic
        self.own = knobs[0] if width is None else None
        self.width = width or (lambda: knobs[0].value)
        #: The results that may wait, beyond the stage's `capacity`.
        self.prefetch = 0

    @property
    def calls(self) -> int:
        return max(knob.value for knob in self.knobs)


class Governor:
    """Keeps one run's stage to its `Tuning`."""

    def __init__(
        self, tuning: Tuning, capacity: int, meter: Meter, outbox: Mailbox, stopwatch: Stopwatch
    ) -> None:
        self._tuning, self._capacity = tuning, capacity
        self._meter, self._outbox, self._stopwatch = meter, outbox, stopwatch
        self._facts: dict[str, object] | None = None
        self._short_of_memory = False
        self._cpu = 0.0

    @contextmanager
    def governing(self) -> Iterator[None]:
        self.clock = loop_clock()
        self._paused = self._time_paused()
        # The lists are replaced and never changed, since other threads read them.
        for knob in self._tuning.knobs:
            knob.outlets = [*knob.outlets, self._outbox]
            knob.restart(self.clock())
        try:
            yield
        finally:
            expect_calls(self, 0)
            for knob in self._tuning.knobs:
                knob.outlets = [outlet for outlet in knob.outlets if outlet is not self._outbox]

    def record(self, seconds: float, samples: int) -> None:
        """Count an item that the stage has finished."""
        if (knob := self._tuning.own) is not None:
            knob.add_cpu(self._meter.cpu_seconds - self._cpu)
            self._cpu, now = self._meter.cpu_seconds, self.clock()
            knob.record(now - seconds, now, samples)

    def adjust(self) -> None:
        """Set the stage's workers and its mailbox's places for the next item."""
        tuning, outbox = self._tuning, self._outbox
        width = tuning.width()
        if tuning.automatic:
            self._skip_pause()
            if (lack := outbox.take_lack()) is not None:
                self._short_of_memory = lack == "bytes"
                if lack == "places" and tuning.prefetch < (most := max(4, 2 * width)):
                    tuning.prefetch = min(tuning.prefetch + width, most)
        outbox.places = width + self._capacity + tuning.prefetch
        if width != self._meter.workers:
            self._meter.set_workers(width)
        self._report()

    def _time_paused(self) -> float:
        return self.clock() - self._stopwatch.read()

    def _skip_pause(self) -> None:
        before, self._paused = self._paused, self._time_paused()
        if self._paused - before > _PAUSE:
            for knob in self._tuning.knobs:
                knob.restart(self.clock())

    def _report(self) -> None:
        ceiling = next((knob.ceiling for knob in self._tuning.knobs if knob.ceiling), None)
        facts: dict[str, object] = {
            "calls": (calls := self._tuning.calls),
            "ceiling": ceiling or ("memory" if self._short_of_memory else None),
            "fills_loop": any(knob.fills_loop for knob in self._tuning.knobs),
        }
        if facts != self._facts:
            self._facts = facts
            expect_calls(self, calls)
            self._meter.note(automatic=self._tuning.automatic, **facts)
