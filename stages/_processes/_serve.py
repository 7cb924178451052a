"""A worker process's loop: it answers one request at a time, from any of its lines."""

import os
import selectors
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from ._job import Job
from ._pickling import pack, unpack, unpicklable
from ._shelf import Phase, Shelf, Status

BELL = b"!"
_REMEDY = "Return arrays, tensors, numbers, text or containers of those, or leave out processes=."


class Reply(NamedTuple):
    value: Any
    error: BaseException | None
    seconds: float
    cpu_seconds: float


def serve(setup: int, status_file: int, *lines: int) -> NoReturn:
    """The arguments are descriptors. A line has two: a socket that is rung, and a shelf."""
    status, code = Status(status_file), 0
    try:
        with ExitStack() as contexts:
            status.enter(Phase.OPENING)
            work = _open(Shelf(setup), status, contexts)
            _answer_all(dict(zip(lines[::2], map(Shelf, lines[1::2]), strict=True)), work, status)
            status.enter(Phase.LEAVING)
    except BaseException:
        traceback.print_exc()
        code = 1
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    # Taking the interpreter down in order would make the parent wait half a second.
    os._exit(code)


def _open(setup: Shelf, status: Status, contexts: ExitStack) -> Any:
    """The job, or else the error that is the answer to every request."""
    try:
        torch.set_num_threads(1)
        recipe, sys.argv[:], dtype = unpack(setup.share())
        torch.set_default_dtype(dtype)
        return Job(recipe, status, contexts)
    except BaseException as error:
        error.add_note("while a worker process was starting")
        return _portable(error)


def _answer_all(lines: dict[int, Shelf], job: Any, status: Status) -> None:
    selector = selectors.DefaultSelector()
    for bell, shelf in lines.items():
        selector.register(bell, selectors.EVENT_READ, shelf)
    status.enter(Phase.IDLE)
    with suppress(ConnectionError):  # the parent has hung up
        while True:
            for line, _ in selector.select():
                if not os.read(line.fd, 1) or status.words[Status.STOP]:
                    return
                status.words[Status.SHELF] = line.data.descriptor
                status.enter(Phase.WORKING)
                if isinstance(job, Job):
                    _answer(line.data, partial(_call, job, line.data))
                else:
                    line.data.put(pack(Reply(None, job, 0.0, 0.0))[0])
                status.enter(Phase.IDLE)
                os.write(line.fd, BELL)


def _call(job: Job, shelf: Shelf) -> Any:
    method, arguments = unpack(shelf.take())
    return getattr(job, method)(*arguments)


def _answer(shelf: Shelf, call: Callable[[], Any]) -> None:
    started, cpu = time.perf_counter(), time.process_time()
    try:
        value = call()
        reply = Reply(value, None, time.perf_counter() - started, time.process_time() - cpu)
        try:
            pieces, _ = pack(reply)
        except Exception as error:
            raise unpicklable({"a worker's result": value}, error, _REMEDY) from None
        shelf.put(pieces)
    except BaseException as error:
        shelf.put(pack(Reply(None, _portable(error), 0.0, time.process_time() - cpu))[0])


def _portable(error: BaseException) -> Any:
    """What arrives as `error`, or as the nearest thing that can, with its traceback in a note."""
    report = traceback.TracebackException.from_exception(error)
    report.__notes__ = None
    where = f"in the worker process {os.getpid()}:\n{''.join(report.format()).rstrip()}"
    notes = [*getattr(error, "__notes__", ()), where]
    error.__notes__ = notes
    for candidate in (error, _Rebuilt(type(error), error.args, vars(error))):
        with suppress(Exception):
            copy = unpack([bytearray(piece) for piece in pack(candidate)[0]])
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
