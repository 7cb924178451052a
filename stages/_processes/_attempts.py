"""A reader's time-out and retries on a process's main thread, where a timer's signal can end a call."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from ...pipeline._internal import log_retry, pauses
from .._fetching._persistence import Persistence, name_samples
from ._shelf import Status

T = TypeVar("T")

#: A call that the signal has not ended by then is inside C code, and the parent kills the worker.
_SECONDS_TO_YIELD = 5.0


class _Late(BaseException):
    """Not an `Exception`, which a reader's own loop of retries would swallow."""


class Attempts:
    def __init__(self, persistence: Persistence, status: Status) -> None:
        self._persistence, self._status = persistence, status

    def repeat(self, read: Callable[[Any, Any], T], reader: object, argument: Any) -> T:
        for pause in pauses(self._persistence.retries):
            try:
                return self.once(read, reader, argument)
            except Exception as error:
                log_retry(type(reader).__name__, error, name_samples(argument), pause)
            time.sleep(pause)
        return self.once(read, reader, argument)

    def once(self, read: Callable[[Any, Any], T], reader: object, argument: Any) -> T:
        if (
            not (timeout := self._persistence.timeout)
            or threading.current_thread() is not threading.main_thread()
        ):
            return read(reader, argument)
        self._status.words[Status.DEADLINE] = int(1000 * (time.monotonic() + timeout + _SECONDS_TO_YIELD))
        try:
            with _alarm(timeout):
                return read(reader, argument)
        except _Late as late:
            raise self._persistence.timed_out(type(reader).__name__, argument) from late
        finally:
            self._status.words[Status.DEADLINE] = 0


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """The script's own timer, if it has one, goes on afterwards."""
    began, (left, interval) = time.monotonic(), signal.setitimer(signal.ITIMER_REAL, 0)
    handler = signal.signal(signal.SIGALRM, _ring)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, left and max(1e-6, began + left - time.monotonic()), interval)


def _ring(*_: object) -> NoReturn:
    raise _Late
