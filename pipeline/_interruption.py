"""What a signal changes: a consumer may give up its wait, and stopping has little patience for calls."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

#: How often a consumer that waits looks up from it.
LOOK_EVERY = 0.1
_PATIENCE = 0.3

_signals = 0


class _PerThread(threading.local):
    look: Callable[[float], None] | None = None


_this_thread = _PerThread()


def hurry() -> None:
    """Say that a signal is ending the work that is under way. What begins later is not affected."""
    global _signals
    _signals += 1


class Haste:
    """Made when a piece of work begins, this tells it whether a signal has come since."""

    def __init__(self) -> None:
        self._signals = _signals

    def __bool__(self) -> bool:
        return self._signals != _signals

    def patience(self, usual: float) -> float:
        """The seconds to wait for a call whose result nobody wants."""
        return min(usual, _PATIENCE) if self else usual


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
