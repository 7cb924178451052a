"""Where the time of the thread that calls the trainer goes, and its GPU's.

What the thread does is nested: a callback may evaluate, and that evaluation wait for other ranks. So each
moment is booked under its *path*, the labels of all that it is inside, from the outermost.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Literal, TypeVar

from ...pipeline._internal import tracing
from ...store._internal import Kind, this_thread
from ._timing import DeviceClock

T = TypeVar("T")

#: An *activity* is training or an evaluation. Within it lie its *watch*, and in that its loader's *passes*.
Stretch = Kind | Literal["activity", "watch", "pass", "data"]
Path = tuple[tuple[Stretch, str], ...]

#: What is no part of a pass that it interrupts.
_APART = ("activity", "tournament")
_TRACE_LABELS = {"ranks": "waiting for ranks", "checkpoints": "checkpoint"}


class Timesheet:
    """Of one call of the trainer."""

    def __init__(self, device: DeviceClock | None = None) -> None:
        self.path: Path = ()
        self._device = device
        self._seconds: defaultdict[Path, float] = defaultdict(float)
        self._since = time.perf_counter()
        #: For each label of the path, what its end must put back.
        self._undo: list[ExitStack | None] = []
        self._pauses: list[Callable[[], AbstractContextManager[None]]] = []

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Hear of this thread's waits."""
        outer, this_thread.timer = this_thread.timer, self
        try:
            yield
        finally:
            this_thread.timer = outer

    def begin(self, kind: Stretch, name: str = "") -> None:
        self._undo.append(self._announce(kind, name) if tracing.active or kind in _APART else None)
        self._turn((*self.path, (kind, name)))

    def end(self) -> None:
        self._turn(self.path[:-1])
        if (undo := self._undo.pop()) is not None:
            undo.close()

    @contextmanager
    def during(self, kind: Stretch, name: str = "") -> Iterator[None]:
        self.begin(kind, name)
        try:
            yield
        finally:
            self.end()

    @contextmanager
    def pausing(self, pause: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """Meanwhile, `pause` goes around each evaluation and each round of a tournament."""
        self._pauses.append(pause)
        try:
            yield
        finally:
            self._pauses.remove(pause)

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """The same batches. On a GPU, the time that it stands idle between two is its wait for data."""
        return batches if self._device is None else self._marked(batches, self._device)

    def on_host(self) -> dict[Path, float]:
        self._turn(self.path)
        return dict(self._seconds)

    def on_device(self) -> dict[Path, float]:
        """As far as the GPU has come. A hook that reads a result waits for the step, but holds up no GPU."""
        if self._device is None:
            return {}
        self._device.read()
        return dict(self._device.seconds)

    def _turn(self, path: Path) -> None:
        now = time.perf_counter()
        self._seconds[self.path] += now - self._since
        self.path, self._since = path, now
        if self._device is not None:
            self._device.mark(path)

    def _announce(self, kind: Stretch, name: str) -> ExitStack:
        undo = ExitStack()
        if kind in _APART:
            pauses, self._pauses = self._pauses, []
            undo.callback(setattr, self, "_pauses", pauses)
            for pause in pauses:
                undo.enter_context(pause())
        label = name if kind == "callbacks" else _TRACE_LABELS.get(kind)
        if label and tracing.active and "checkpoints" not in dict(self.path):
            before = tracing.turn(label)
            undo.callback(lambda: tracing.active and tracing.turn(before))
        return undo

    def _marked(self, batches: Iterator[T], device: DeviceClock) -> Iterator[T]:
        while True:
            with self.during("data"):
                device.read()
                batch = next(batches, None)
            if batch is None:
                return
            yield batch
