"""One run's worker processes, from their start to their end. Any thread may call them."""

import signal
import threading
import time
from copy import copy
from functools import partial
from typing import Any

from ...pipeline._internal import PATIENCE, Haste
from .._data._turn import turn
from ._fork import can_fork
from ._hazards import flush_logs, locks_held, obstacle_in
from ._job import Recipe
from ._pickling import pack, unpack
from ._serve import Reply, serve
from ._worker import LINES, Line, Worker


class Death(RuntimeError):
    """A worker process has died."""

    aborted = False


class Crew:
    """After one worker's death, every call fails with that news."""

    def __init__(self, recipe: Recipe) -> None:
        self.workers: list[Worker] = []
        self._recipe, self._haste = recipe, Haste()
        self._changed = threading.Condition()
        self._failure: Exception | None = None
        #: Held while a worker is being added, so that none comes after the end.
        self._forking = threading.Lock()

    def grow(self, count: int) -> str | None:
        """Fork the calling thread until there are `count` workers, or say what stands in the way."""
        if not can_fork():
            return "they need Linux"
        # No other thread is in the middle of the user's code, which would stay there in the copy.
        with turn(), self._forking:
            if obstacle := obstacle_in(reach := self._recipe.reach()):
                return obstacle
            flush_logs(reach)
            with locks_held(reach) as (locks, obstacle):
                while len(self.workers) < count and not (self._failure or obstacle):
                    worker = Worker(len(self.workers) + 1, partial(serve, self._recipe, reach, locks.close))
                    with self._changed:
                        self.workers.append(worker)
                        self._changed.notify_all()
            return obstacle

    def call(self, method: str, arguments: tuple[Any, ...], about: str) -> Reply:
        """Have the least busy worker call a method of its job. `about` names the samples."""
        if (reserved := self._reserve(about)) is None:
            return self._news()
        worker, line = reserved
        try:
            if (pieces := worker.ask(line, pack((method, arguments)))) is None:
                if self._failure is None:
                    death = Death(worker.obituary())
                    death.aborted = worker.process.returncode == -signal.SIGABRT
                    self._fail(death)
                return self._news()
            reply: Reply = unpack(pieces)
            return reply
        finally:
            with self._changed:
                del worker.busy[line]
                self._changed.notify_all()

    def whereabouts(self, about: str) -> str:
        with self._changed:
            return "; ".join(worker.whereabouts() for worker in self.workers if about in worker.busy.values())

    def end(self) -> None:
        """Dismiss the workers, and wait until they and their descriptors are gone."""
        self._fail(RuntimeError("the loader's worker processes have been stopped"))
        with self._forking:
            now = time.monotonic()
        for worker in self.workers:
            worker.dismiss()
        for worker in self.workers:
            worker.end(now, self._haste.patience(PATIENCE))
        # A descriptor that is closed under a call might come to mean another file.
        with self._changed:
            self._changed.wait_for(lambda: not any(worker.busy for worker in self.workers))
        for worker in self.workers:
            worker.close()

    def _reserve(self, about: str) -> tuple[Worker, Line] | None:
        with self._changed:
            while self._failure is None:
                # Of two that are equally busy, the one that has waited longer.
                worker = min(self.workers, key=lambda x: (len(x.busy), x.asked_at), default=None)
                if worker is not None and len(worker.busy) < LINES:
                    return worker, worker.reserve(about)
                self._changed.wait()
        return None

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _news(self) -> Reply:
        """A copy of the failure, since each stage adds notes to what it catches.

        It is not raised here, where nobody may be waiting: its frames would keep the dataset alive.
        """
        return Reply(None, copy(self._failure), 0.0, 0.0)
