"""Reading in a forked child, where TensorStore aborts the process if it has run in the parent."""

import asyncio
import os
import pickle
import selectors
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_has_run = _barred = False


def tensorstore_is_barred() -> bool:
    return _barred


def _before_fork() -> None:
    """Only its counters tell whether the user's own code has run it. Without them, assume so."""
    global _has_run
    if not _has_run and (library := sys.modules.get("tensorstore")):
        try:
            metrics = library.experimental_collect_matching_metrics()
            _has_run = any(isinstance(each.get("value"), int) for x in metrics for each in x["values"])
        except (AttributeError, KeyError, TypeError):
            _has_run = True


def _after_fork() -> None:
    global _barred
    _barred = _has_run


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


class Handle(Generic[T]):
    """An object of TensorStore's. Unpickling one runs it, so a copy leaves that until it is used."""

    def __init__(self, value: T) -> None:
        global _has_run
        _has_run = True
        self._value: T | None = value
        self._pickled = pickle.dumps(value)

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": None, "_pickled": self._pickled}

    def get(self) -> T:
        if (value := self._value) is None:
            value = self._value = pickle.loads(self._pickled)
        return value


class _InlineLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__(selectors.PollSelector())

    def run_in_executor(self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self.create_future()
        future.set_result(func(*args))
        return future


def can_run_inline() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return True
    return False


def run_inline(work: Coroutine[Any, Any, T]) -> T:
    """Run zarr-python on this thread alone.

    Its own loop and threads take twice as long for a row, and a fork can leave their lock held.
    """
    with asyncio.Runner(loop_factory=_InlineLoop) as runner:
        return runner.get_loop().run_until_complete(work)
