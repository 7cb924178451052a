"""The compute actor for a consumer outside Trio: it hands results from the background loop to a thread."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import trio

from . import _background as background
from ._interruption import LOOK_EVERY, Haste, hurry, look_up
from ._mailbox import Slot
from ._run import Run
from ._threads import EXIT_PATIENCE, PATIENCE, on_engine_thread
from ._turn import StandingAside

#: After a signal, the longest wait for a run to stop. A coroutine that never awaits would make it endless.
_SECONDS_TO_STOP = 1.5
#: Actors bound their own stop by less than this. It is met if the waiting thread holds a lock that they need.
_LONGEST_STOP = 2 * (PATIENCE + EXIT_PATIENCE)


class Witness:
    """As a local of a generator, it tells a `break` from the garbage collector finding the generator.

    The collector interrupts any thread, whatever locks it holds, so what it ends must not wait.
    """

    def __init__(self) -> None:
        # Only the collector clears a reference with a callback before it runs finalizers.
        self._reference = weakref.ref(self, id)

    @property
    def collected(self) -> bool:
        return self._reference() is None


class Handoff:
    """Starts `run` on the background loop and iterates over its results, on the caller's thread."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # Results; None once everything has stopped; and calls for this thread to make.
        self._queue: SimpleQueue[Slot | Callable[[], object] | None] = SimpleQueue()
        self._taken = trio.Semaphore(0)
        self._ended = self._cancelled = self._abandoned = self._has_result = False
        self._haste, self._process = Haste(), os.getpid()
        self._job = background.submit(self._serve)
        self._job.future.add_done_callback(lambda _, queue=self._queue: queue.put(None))  # type: ignore[misc]

    @property
    def alive(self) -> bool:
        """False once the run has ended, and in a forked child, which has none of its threads."""
        return self._job.alive

    @property
    def ready(self) -> bool:
        """Whether `next` would not wait."""
        return (self._has_result or not self.alive) and not self.run.on_demand

    async def _serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.run.supervise, self._execute)
            while (slot := await self.run.next_slot()) is not None:
                self._has_result = True
                self._queue.put(slot)
                if slot.error is not None:
                    return
                del slot
                await self._taken.acquire()

    def open_gate(self) -> None:
        self._job.call_soon(self.run.open_gate)

    def _execute(self, call: Callable[[], object]) -> None:
        if self._abandoned:
            threading.Thread(target=call, name="headrace-leave", daemon=True).start()
        else:
            self._queue.put(call)

    def __iter__(self) -> "Handoff":
        return self

    def __next__(self) -> Any:
        if self._process != os.getpid():
            raise RuntimeError(
                "this loop began before the process was forked, and its threads have stayed in the parent. "
                "Begin a new loop in the child."
            )
        if self.run.on_demand:
            self._job.call_soon(self.run.ask)
        self.run.compute.add_running(-1)
        try:
            with StandingAside():
                slot = self._next_slot(look_up)
        except KeyboardInterrupt:
            hurry()
            raise
        finally:
            self.run.compute.add_running(+1)
        if slot is None:
            if not self._cancelled:
                self._job.future.result()
            raise StopIteration
        if slot.error is not None:
            raise slot.error
        self._has_result = False
        self._job.call_soon(self._taken.release)
        return slot.item

    def _next_slot(self, look: Callable[[float], None]) -> Slot | None:
        began = time.monotonic()

        def look_now() -> None:
            look(time.monotonic() - began)

        while not self._ended:
            try:
                message = self._queue.get(timeout=LOOK_EVERY)
            except Empty:
                # No call here: its error, or a Ctrl-C seen after it, would have `Empty` for its context.
                message = look_now
            if isinstance(message, Slot):
                return message
            if message is None:
                self._ended = True
            elif isinstance(raised := message(), KeyboardInterrupt):
                raise raised  # ahead of the results that are waiting
        return None

    def cancel(self) -> None:
        """Stop the run without waiting for it. Safe in a finalizer."""
        self._cancelled = True
        self._job.cancel()

    def abandon(self) -> None:
        """`cancel`, with no `close` to come. What this thread would have left is then left by another."""
        self._abandoned = True
        self.cancel()

    def close(self) -> None:
        """Stop the run and wait for that, which takes a few seconds at most."""
        self.cancel()
        # A forgotten loop can be let go on any thread, and after the background loop has gone.
        if self.alive and not on_engine_thread():
            with StandingAside():
                while self._next_slot(self._give_up_if_due) is not None:
                    pass
        self.run.raise_error_at_stop()

    def _give_up_if_due(self, waited: float) -> None:
        self._ended |= waited > (_SECONDS_TO_STOP if self._haste else _LONGEST_STOP)
