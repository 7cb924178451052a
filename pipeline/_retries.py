"""Trying a call again, after pauses that double."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from numbers import Real
from typing import TypeVar

import trio

T = TypeVar("T")

_log = logging.getLogger("headrace.pipeline")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and (isinstance(timeout, bool) or not (isinstance(timeout, Real) and timeout > 0)):
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}")


def pauses(retries: int) -> Iterator[float]:
    pause = _FIRST_PAUSE
    for _ in range(retries):
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def log_retry(who: str, error: Exception, what: str, pause: float) -> None:
    """Say that the call will be made again; or raise the error, if it says that it is `lasting`."""
    if getattr(error, "lasting", False) is True:
        raise error
    _log.warning("%s raised %r on %s; trying again in %g s", who, error, what, pause)


async def with_retries(
    call: Callable[[], Awaitable[T]], retries: int, who: str, what: Callable[[], str]
) -> T:
    for pause in pauses(retries):
        try:
            return await call()
        except Exception as error:
            log_retry(who, error, what(), pause)
        await trio.sleep(pause)
    return await call()
