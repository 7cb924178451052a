"""The compute actor for a consumer outside Trio: it hands results from the background loop to a thread."""

import os
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import trio

from . import _background as background
from ._mailbox import Slot
from ._run import Run
from ._threads import on_engine_thread


class Handoff:
    """Starts `run` on the background loop and iterates over its results, on the caller's thread."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # Results; None once everything has stopped; and, in lockstep, calls for this thread to make.
        self._queue: SimpleQueue[Slot | Callable[[], None] | None] = SimpleQueue()
        self._taken = trio.Semaphore(0)
        self._ended = False
        self._process = os.getpid()
        self._job = background.submit(self._serve)
        self._job.future.add_done_callback(lambda _, queue=self._queue: queue.put(None))  # type: ignore[misc]

    @property
    def alive(self) -> bool:
        """False once the run has ended, and in a forked child, which has none of its threads."""
        return self._process == os.getpid() and not self._job.future.done()

    async def _serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.run.supervise, self._queue.put)
            while (slot := await self.run.next_slot()) is not None:
                self._queue.put(slot)
                if slot.error is not None:
                    return
                del slot
                await self._taken.acquire()

    def __iter__(self) -> "Handoff":
        return self

    def __next__(self) -> Any:
        if self.run.lockstep:
            self._job.call_soon(self.run.ask)
        self.run.compute.add_running(-1)
        try:
            slot = self._next_slot()
        finally:
            self.run.compute.add_running(+1)
        if slot is None:
            self._job.future.result()
            raise StopIteration
        if slot.error is not None:
            raise slot.error
        self._job.call_soon(self._taken.release)
        return slot.item

    def _next_slot(self) -> Slot | None:
        while not self._ended:
            message = self._queue.get()
            if isinstance(message, Slot):
                return message
            if message is None:
                self._ended = True
            else:
                message()
        return None

    def cancel(self) -> None:
        """Stop the run without waiting for it. Safe in a finalizer."""
        self._job.cancel()

    def close(self) -> None:
        """Stop the run and wait for that, which takes a few seconds at most."""
        self.cancel()
        # The garbage collector can close a forgotten loop from any thread, and after the loop has gone.
        if self.alive and not on_engine_thread():
            while self._next_slot() is not None:
                pass
        self.run.raise_error_at_stop()
