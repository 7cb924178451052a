"""A worker process's loop: it answers one request at a time, from any of its lines."""

import os
import selectors
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from .._data._rows import needs_entering
from ._fork import used_a_connection
from ._hazards import flush_logs
from ._job import Job, Recipe
from ._pickling import Unsendable, pack, unpack
from ._reach import Reach
from ._shelf import Phase, Shelf, Status

_INHERITED = "it uses a connection that was open before the loop, which processes cannot share"


class Reply(NamedTuple):
    value: Any
    error: BaseException | None
    seconds: float
    cpu_seconds: float


def serve(
    recipe: Recipe,
    reach: Reach,
    unlock: Callable[[], None],
    status: Status,
    lines: dict[socket.socket, Shelf],
) -> None:
    """`lines` has a shelf for each socket that is rung."""
    unlock()
    with ExitStack() as contexts:
        _answer_all(lines, job := _open(recipe, reach, status, contexts), status)
        status.enter(Phase.LEAVING)
    flush_logs(job.reach if isinstance(job, Job) else reach)


def _open(recipe: Recipe, reach: Reach, status: Status, contexts: ExitStack) -> Any:
    """The job, or else the error that is the answer to every request."""
    for leaf in filter(needs_entering, recipe.leaves_read):
        try:
            contexts.enter_context(leaf)
        except BaseException as error:
            error.add_note(f"while opening the reader {type(leaf).__name__}")
            return _portable(error)
    return Job(recipe, status, recipe.reach() if any(map(needs_entering, recipe.leaves_read)) else reach)


def _answer_all(lines: dict[socket.socket, Shelf], job: Any, status: Status) -> None:
    selector = selectors.DefaultSelector()
    for bell, shelf in lines.items():
        selector.register(bell, selectors.EVENT_READ, (bell, shelf))
    status.enter(Phase.IDLE)
    with suppress(ConnectionError):  # the parent has hung up
        while True:
            for line, _ in selector.select():
                bell, shelf = line.data
                if (request := shelf.receive(bell)) is None or status.words[Status.STOP]:
                    return
                status.words[Status.SHELF] = shelf.descriptor
                status.enter(Phase.WORKING)
                reply = _answer(job, request) if isinstance(job, Job) else pack(Reply(None, job, 0.0, 0.0))
                if used_a_connection():
                    reply = pack(Reply(None, Unsendable(_INHERITED), 0.0, 0.0))
                status.enter(Phase.IDLE)
                shelf.send(reply, bell)
                del request, reply


def _answer(job: Job, request: list[Any]) -> list[memoryview]:
    started, cpu = time.perf_counter(), time.process_time()
    try:
        value = job.call(*unpack(request))
        return pack(Reply(value, None, time.perf_counter() - started, time.process_time() - cpu))
    except BaseException as error:
        return pack(Reply(None, _portable(error), 0.0, time.process_time() - cpu))


def _portable(error: BaseException) -> Any:
    """What arrives as `error`, or as the nearest thing that can, with its traceback in a note."""
    report = traceback.TracebackException.from_exception(error)
    report.__notes__ = None
    where = f"in the worker process {os.getpid()}:\n{''.join(report.format()).rstrip()}"
    notes = [*getattr(error, "__notes__", ()), where]
    error.__notes__ = notes
    for candidate in (error, _Rebuilt(type(error), error.args, vars(error))):
        with suppress(Exception):
            copy = unpack([bytearray(piece) for piece in pack(candidate)])
            if str(copy) == str(error) and copy.__notes__ == notes:
                return candidate
    return _Rebuilt(RuntimeError, (f"{type(error).__name__}: {error}",), {"__notes__": notes})


class _Rebuilt:
    """Unpickles as an exception without calling its `__init__`, which often takes other arguments."""

    def __init__(self, kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> None:
        self._reduced = (_bare_exception, (kind, args), state)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _bare_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error
