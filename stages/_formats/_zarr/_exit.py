"""Getting every thread out of TensorStore before the program ends.

Python ends a daemon thread that asks for the GIL after that, and inside TensorStore this aborts the process.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_PATIENCE = 10.0

#: By thread, the futures that it waits for.
_inside: dict[int, list[Any]] = {}
_ending = False


@contextmanager
def in_tensorstore() -> Iterator[None]:
    """Make all calls to it in here, and wait through `results`. These do not nest."""
    _hook()
    _inside[threading.get_ident()] = []
    try:
        if not _must_stop():
            yield
    finally:
        del _inside[threading.get_ident()]
        if _must_stop():
            threading.Event().wait()


def results(*futures: Any) -> list[Any]:
    _inside[threading.get_ident()] = list(futures)
    return [future.result() for future in futures]


def _must_stop() -> bool:
    return _ending and threading.current_thread() is not threading.main_thread()


@cache
def _hook() -> None:
    """Registered after TensorStore's own hook, so that it runs before that."""
    import tensorstore  # noqa: F401

    atexit.register(_call_out)


def _call_out() -> None:
    global _ending
    _ending, deadline = True, time.monotonic() + _PATIENCE
    while _inside and time.monotonic() < deadline:
        for futures in list(_inside.values()):
            for future in futures:
                future.cancel()
        time.sleep(0.005)


os.register_at_fork(after_in_child=_inside.clear)
