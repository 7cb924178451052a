"""What a signal changes: a consumer may give up its wait, and stopping has little patience for calls."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: How often a consumer that waits looks up from it.
LOOK_EVERY = 0.1
_PATIENCE = 0.3
#: A program that is still running by then has dealt with the signal and gone on.
_HURRY_SECONDS = 30.0

_hurried_until = 0.0


class _PerThread(threading.local):
    look: Callable[[float], None] | None = None


_this_thread = _PerThread()


def hurry() -> None:
    """Say that a signal is ending the program. The next run takes that back."""
    global _hurried_until
    _hurried_until = time.monotonic() + _HURRY_SECONDS


def calm() -> None:
    global _hurried_until
    _hurried_until = 0.0


def interrupted() -> bool:
    return time.monotonic() < _hurried_until


def patience(usual: float) -> float:
    """The seconds to wait for a call whose result nobody wants."""
    return min(usual, _PATIENCE) if interrupted() else usual


@contextmanager
def while_waiting(look: Callable[[float], None] | None) -> Iterator[None]:
    """While this thread waits for a result, `look` is told the seconds so far, and may raise."""
    outer, _this_thread.look = _this_thread.look, look
    try:
        yield
    finally:
        _this_thread.look = outer


def look_up(waited: float) -> None:
    if _this_thread.look is not None:
        _this_thread.look(waited)
