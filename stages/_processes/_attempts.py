"""A reader's time-out and retries inside a worker process, where a timer's signal can end a call."""

import signal
import time
from collections.abc import Callable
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
        if persistence.timeout:
            signal.signal(signal.SIGALRM, _ring)

    def repeat(self, call: Callable[[], T], reader: object, argument: Any) -> T:
        for pause in pauses(self._persistence.retries):
            try:
                return self.once(call, reader, argument)
            except Exception as error:
                log_retry(type(reader).__name__, error, name_samples(argument), pause)
            time.sleep(pause)
        return self.once(call, reader, argument)

    def once(self, call: Callable[[], T], reader: object, argument: Any) -> T:
        if not (timeout := self._persistence.timeout):
            return call()
        self._status.words[Status.DEADLINE] = int(1000 * (time.monotonic() + timeout + _SECONDS_TO_YIELD))
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, timeout)
                return call()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except _Late as late:
            raise self._persistence.timed_out(type(reader).__name__, argument) from late
        finally:
            self._status.words[Status.DEADLINE] = 0


def _ring(*_: object) -> NoReturn:
    raise _Late
