"""Marking what holds up a thread's own work, for whoever is timing that thread."""

import threading
from contextlib import ContextDecorator
from typing import Literal, Protocol

Kind = Literal["ranks", "checkpoints", "callbacks", "tournament", "writing"]


class Timer(Protocol):
    def begin(self, kind: Kind, name: str) -> None: ...

    def end(self) -> None: ...


class _PerThread(threading.local):
    timer: Timer | None = None


#: Its `timer` is told of this thread's waits, which may be nested.
this_thread = _PerThread()


class waiting(ContextDecorator):
    """A `with` block, or a function, whose time is not compute."""

    def __init__(self, kind: Kind, name: str = "") -> None:
        self._kind: Kind = kind
        self._name = name

    def __enter__(self) -> None:
        if (timer := this_thread.timer) is not None:
            timer.begin(self._kind, self._name)

    def __exit__(self, *_: object) -> None:
        if (timer := this_thread.timer) is not None:
            timer.end()
