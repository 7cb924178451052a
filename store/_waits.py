"""Marking where a thread waits for other ranks or for a checkpoint, for whoever is timing that thread."""

import threading
from contextlib import ContextDecorator
from typing import Literal, Protocol

Kind = Literal["ranks", "checkpoints"]


class Timer(Protocol):
    def begin_wait(self, kind: Kind) -> None: ...

    def end_wait(self) -> None: ...


class _PerThread(threading.local):
    timer: Timer | None = None


#: Its `timer` is told of this thread's waits, which may be nested.
this_thread = _PerThread()


class waiting(ContextDecorator):
    """A `with` block, or a function, whose time is not compute."""

    def __init__(self, kind: Kind) -> None:
        self._kind: Kind = kind

    def __enter__(self) -> None:
        if (timer := this_thread.timer) is not None:
            timer.begin_wait(self._kind)

    def __exit__(self, *_: object) -> None:
        if (timer := this_thread.timer) is not None:
            timer.end_wait()
