"""Steps that all ranks take together. A step that fails on one rank fails on all, so none is left waiting."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._ranks._collectives import Collectives

T = TypeVar("T")


class Team:
    """The ranks, busy `doing` one thing. Its calls wait for the others, so none belongs on the Trio loop."""

    def __init__(self, collectives: Collectives, doing: str) -> None:
        self.rank, self.size = collectives.rank, collectives.size
        self._collectives = collectives
        self._doing = doing

    def each(self, function: Callable[..., T], *args: Any) -> list[T]:
        """Call `function` on every rank, and give all their results, which must be small."""
        try:
            result = function(*args)
        except Exception as error:
            return self.gather(None, error)  # type: ignore[arg-type]
        return self.gather(result)

    def own(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` on every rank, and give this rank's result once all have theirs."""
        results: list[T] = []
        self.each(lambda: results.append(function(*args)))
        return results[0]

    def first(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` on rank 0, and give its result, of any size, to all."""
        if self.size == 1:
            return function(*args)
        pickled = self.own(lambda: pickle.dumps(function(*args)) if self.rank == 0 else b"")
        message = np.empty(self.gather(len(pickled))[0], np.uint8)
        message[: len(pickled)] = np.frombuffer(pickled, np.uint8)
        self._collectives.start_broadcast(message, self._doing).wait()
        result: T = pickle.loads(message.data)
        return result

    def gather(self, value: T, failure: Exception | None = None) -> list[T]:
        """Every rank's `value`. If any has a `failure`, all raise that of the lowest such rank."""
        if failure is not None and self.size == 1:
            raise failure
        named = None if failure is None else _naming(self.rank, failure)
        answers = self._collectives.meet(self._doing, (value, named))
        for _, error in answers:
            if error is not None:
                raise error from failure
        return [value for value, _ in answers]


def _naming(rank: int, error: Exception) -> Exception:
    """A copy of `error` that names its rank, and that any rank can unpickle."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"on rank {rank}, {error.strerror}", error.filename)
    if type(error) in (ValueError, TypeError, RuntimeError):
        return type(error)(f"on rank {rank}, {error}")
    return RuntimeError(f"on rank {rank}, {type(error).__name__}: {error}")
