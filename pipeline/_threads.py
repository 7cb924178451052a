"""Long-lived worker threads for an actor's plain functions.

Trio's own thread cache gives a call any thread and keeps idle ones alive. An actor needs the opposite:
its context manager is entered, used and left on one thread, and its threads end when it does.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import trio

from ._interruption import Haste
from ._measuring._meters import current_meter
from ._measuring._probe import StageThread, ThreadUse
from ._turn import Errand

T = TypeVar("T")
Executor = Callable[[Callable[[], object]], None]

_log = logging.getLogger("headrace.pipeline")

#: Seconds that an actor stopped early waits for calls under way, and for its context manager to exit.
PATIENCE = 1.5
EXIT_PATIENCE = 10.0
#: A thread that has had no call for this many seconds is one that tuning no longer wants.
_SURPLUS_AFTER = 10.0

#: Where a task has this set, its calls go to that executor in place of worker threads.
inline_executor: ContextVar[Executor | None] = ContextVar("inline_executor", default=None)

_local = threading.local()


def mark_engine_thread() -> None:
    _local.engine = True


def on_engine_thread() -> bool:
    """Whether waiting for a pipeline from this thread could be waiting for oneself."""
    return getattr(_local, "engine", False)


class Call:
    """One call, made on some thread and awaited on the loop."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function: Callable[[], Any] | None = function
        self._token = trio.lowlevel.current_trio_token()
        self._event = trio.Event()
        self.meter = current_meter.get()
        self._errand = Errand(self.meter)
        self._value: Any = None
        self._error: BaseException | None = None
        self.finished = threading.Event()
        self.finished_at = math.inf

    def __call__(self) -> BaseException | None:
        """Gives what the function raised."""
        # A worker does nothing between two calls, so the end of one serves as the start of the next.
        use = getattr(_local, "use", None) or ThreadUse()
        function, self._function = self._function, None
        try:
            self._value = function and self._errand.run(function)
        except BaseException as error:
            self._error = error
        del function
        raised = self._error
        use.charge(self.meter)
        self.finished_at = time.monotonic()
        self.finished.set()
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._event.set)
        return raised

    def withdraw(self) -> None:
        """If it has not begun, it does nothing."""
        self._function = None

    @property
    def waits(self) -> bool:
        return self._function is not None

    async def result(self, *, drops: bool = True) -> Any:
        """A cancellation that `drops` the call keeps it from taking a further turn."""
        try:
            await self._event.wait()
        except trio.Cancelled:
            if drops:
                self._errand.drop()
            raise
        return self.unwrap()

    def unwrap(self) -> Any:
        value, error = self._value, self._error
        self._value = self._error = None
        if error is not None:
            raise error
        return value


class _Worker:
    def __init__(self, name: str) -> None:
        self.calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.latest: Call | None = None
        # A daemon, so that a call that never returns cannot keep the process alive.
        self.thread = StageThread(target=self._serve, name=f"headrace-{name}", daemon=True)
        self.thread.start()

    @property
    def idle(self) -> bool:
        return self.latest is None or self.latest.finished.is_set()

    def _serve(self) -> None:
        mark_engine_thread()
        _local.use = ThreadUse()
        while (call := self.calls.get()) is not None:
            call()
            del call


class Threads:
    """Up to `limit` threads, started when first needed and ended by leaving `async with`.

    A cancelled `run` returns at once. Its call goes on, and no longer counts against the limit.
    """

    def __init__(self, name: str, limit: float) -> None:
        self.limiter = trio.CapacityLimiter(limit)
        #: Set these to give up on slow calls when leaving, and to tell the context manager of a failure.
        self.hurried = False
        self.failure: BaseException | None = None
        #: Whether a call or the context manager's exit has outlasted the `async with`.
        self.still_at_work = False
        #: Where the context manager is left, if no thread has been started.
        self.inline = inline_executor.get()
        self._name = name
        self._workers: list[_Worker] = []
        self._contexts = ExitStack()
        self._entered = False
        self._haste = Haste()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        try:
            self.limiter.acquire_nowait()
        except trio.WouldBlock:
            await self.limiter.acquire()
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            call = Call(partial(function, *args))
            # What must stay on one thread, and has one already, stays there.
            pinned = self._workers and self.limiter.total_tokens == 1
            (self._start if pinned else inline_executor.get() or self._start)(call)
            result: T = await call.result()
            return result
        finally:
            self.limiter.release()

    async def enter(self, context: AbstractContextManager[Any]) -> None:
        """Enter `context` on the first thread. It is left there once the last call has returned."""
        self._entered = True
        await self.run(self._contexts.enter_context, context)

    def _start(self, call: Call) -> None:
        worker = next((worker for worker in self._workers if worker.idle), None)
        if worker is None:
            worker = _Worker(self._name)
            self._workers.append(worker)
        worker.latest, worker.thread.meter = call, call.meter
        worker.calls.put(call)
        self._end_surplus()

    def _end_surplus(self) -> None:
        """Calls go to the first idle thread, so the last ones are the surplus. The first always stays."""
        workers, cutoff = self._workers, time.monotonic() - _SURPLUS_AFTER
        while len(workers) > 1 and (call := workers[-1].latest) is not None and call.finished_at < cutoff:
            workers.pop().calls.put(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not (self._workers or self._entered):
            return
        leave = Call(partial(self._contexts.__exit__, *exc_info(self.failure)))
        with trio.CancelScope(shield=True):
            if self.inline is not None and not self._workers:
                self.inline(leave)
                with trio.move_on_after(EXIT_PATIENCE):
                    await leave.result(drops=False)
                return
            # The waits are in real time, on a thread, so that a virtual clock cannot skip them.
            report, self.still_at_work = Call(lambda: None), True
            stopper = threading.Thread(
                target=self._stop, args=(leave, report), name=f"headrace-{self._name}-stop", daemon=True
            )
            stopper.start()
            await report.result()
        if not self.still_at_work:
            stopper.join()
            leave.unwrap()

    def _stop(self, leave: Call, report: Call) -> None:
        """Leave the context manager after the last call, however late. `report` lets the actor go on."""
        calls = [worker.latest for worker in self._workers if worker.latest is not None]
        self._wait(calls, lambda: self._haste.patience(PATIENCE), report, "a call")
        if self._entered:
            self._start(leave)
            self._wait([leave], lambda: EXIT_PATIENCE, report, "its __exit__")
        for worker in self._workers:
            worker.calls.put(None)
        for worker in self._workers:
            worker.thread.join()
        self.still_at_work = False
        if not report.finished.is_set():
            report()

    def _wait(self, calls: list[Call], limit: Callable[[], float], report: Call, what: str) -> None:
        deadline = math.inf
        for call in calls:
            while not call.finished.wait(None if report.finished.is_set() else 0.1):
                if self.hurried:
                    deadline = min(deadline, time.monotonic() + limit())
                if time.monotonic() > deadline:
                    if not self._haste:
                        _log.warning("The stage %r has stopped, but %s is still running.", self._name, what)
                    report()


def exc_info(error: BaseException | None) -> tuple[Any, Any, Any]:
    """The arguments of `__exit__`."""
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)
