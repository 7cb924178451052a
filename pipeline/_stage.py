"""The description of one step of a pipeline."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from copy import copy
from typing import Any

from ._checks import whole_number
from ._retries import check_timeout
from ._tuning._governor import Tuning


class Stage:
    """One step of a pipeline: `work` is called on each item, and what it returns goes on.

    Args:
        work: A function, which runs on worker threads; a coroutine function, which runs on the Trio loop; or
            a callable object of either kind. An object that is a context manager, plain or async, is entered
            before the first item and left after the last. With one worker, a plain one stays on one thread.
        name: What statistics and errors call the stage. The default is the name of `work`.
        workers: How many items are worked on at once. Results keep their order.
        capacity: How many results may wait for the next stage, beyond one per worker.
        retries: How often a call that raises is tried again, after a pause that doubles from 0.1 s.
        timeout: Seconds after which a call counts as having raised `TimeoutError`. A coroutine is cancelled.
            A plain function cannot be: it finishes on its own thread, and its result is dropped.
    """

    #: Whether to wait for the first result, whose size bounds the rest, before using a second worker.
    _starts_singly = False
    #: Where set, this says how many workers there are, and `workers` is only the start.
    _tuning: Tuning | None = None

    def __init__(
        self,
        work: Callable[[Any], Any],
        *,
        name: str | None = None,
        workers: int = 1,
        capacity: int = 2,
        retries: int = 0,
        timeout: float | None = None,
    ) -> None:
        if not callable(work):
            raise TypeError(f"a stage's work must be a function or a callable object, not {work!r}")
        check_timeout(timeout)
        self.work = work
        self.name = name or _name_of(work)
        self.workers = whole_number("workers", workers, 1)
        self.capacity = whole_number("capacity", capacity, 0)
        self.retries = whole_number("retries", retries, 0)
        self.timeout = timeout

    def __repr__(self) -> str:
        return f"Stage({self.name!r}, workers={self.workers})"

    def _argument(self, item: Any) -> Any:
        """What `work` is given of an item."""
        return item

    def _result(self, item: Any, returned: Any) -> Any:
        """What goes on, after `work` returned `returned`."""
        return returned


class OpenedStage(Stage):
    """A stage whose work is made for each run: `opener`, given the run's argument, yields it."""

    def __init__(
        self,
        opener: Callable[[Any], AbstractAsyncContextManager[Any]],
        name: str,
        workers: int,
        *,
        capacity: int = 2,
        tuning: Tuning | None = None,
        starts_singly: bool = False,
    ) -> None:
        super().__init__(opener, name=name, workers=workers, capacity=capacity)
        self._tuning, self._starts_singly = tuning, starts_singly


def _name_of(work: object) -> str:
    work = getattr(work, "func", work)  # functools.partial
    return str(getattr(work, "__name__", type(work).__name__)).strip("<>")


def as_stages(stages: Iterable[Stage | Callable[[Any], Any]], taken: Sequence[str]) -> list[Stage]:
    """Stages whose names differ from each other and from `taken`. A repeated name gets a number."""
    names = set(taken)
    result = []
    for given in stages:
        stage = copy(given) if isinstance(given, Stage) else Stage(given)
        name, number = stage.name, 1
        while name in names:
            number += 1
            name = f"{stage.name}-{number}"
        names.add(name)
        stage.name = name
        result.append(stage)
    return result
