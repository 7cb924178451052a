"""One set of worker processes, from their start to their end. Any thread may call them."""

import atexit
import sys
import threading
import time
from contextlib import ExitStack
from copy import copy
from typing import Any

import torch

from ...pipeline._internal import PATIENCE, Haste
from ._job import Recipe
from ._pickling import pack, unpack, unpicklable
from ._serve import Reply
from ._shelf import Shelf
from ._worker import LINES, Line, Worker, new_file

STOPPED = "the loader's worker processes have been stopped"
_REMEDY = (
    "Make it in the reader's __enter__, which each worker process calls. If it is made on first use, set it "
    "back to None after reading a sample in this process. Or leave out processes=."
)
_SAMPLE_REMEDY = "Let samples hold only what can be pickled, or leave out processes=."


class Crew:
    """A thread of its own starts and ends the workers, so neither making nor dismissing a crew waits.

    After one worker's death, every call fails with that news.
    """

    def __init__(self, recipe: Recipe, count: int) -> None:
        self._workers: list[Worker] = []
        self._classes: dict[int, type] = {}
        self._changed = threading.Condition()
        self._failure: Exception | None = None
        self._dismissed = threading.Event()
        self._haste = Haste()
        atexit.register(self.end)
        self._keeper = threading.Thread(
            target=self._keep, args=(recipe, count), name="headrace-processes", daemon=True
        )
        self._keeper.start()

    def call(self, method: str, arguments: tuple[Any, ...], about: str) -> Reply:
        """Have the least busy worker call a method of its job. `about` names the samples."""
        worker, line = self._reserve(about)
        try:
            try:
                pieces, _ = pack((method, arguments), self._classes)
            except Exception as error:
                raise unpicklable({"a parcel": arguments[0]}, error, _SAMPLE_REMEDY) from None
            line.shelf.put(pieces)
            if not worker.ring_and_wait(line):
                if self._failure is None:
                    self._fail(RuntimeError(worker.obituary()))
                raise self._news()
            reply: Reply = unpack(line.shelf.take())
            return reply
        finally:
            with self._changed:
                del worker.busy[line]
                self._changed.notify_all()

    def whereabouts(self, about: str) -> str:
        with self._changed:
            busy = (worker for worker in self._workers if about in worker.busy.values())
            return "; ".join(worker.whereabouts() for worker in busy)

    def dismiss(self) -> None:
        self._dismissed.set()

    def end(self) -> None:
        """Dismiss the workers, and wait until they and their descriptors are gone."""
        self.dismiss()
        if threading.current_thread() is not self._keeper:
            self._keeper.join()

    def _reserve(self, about: str) -> tuple[Worker, Line]:
        with self._changed:
            while self._failure is None:
                worker = min(self._workers, key=lambda worker: len(worker.busy), default=None)
                if worker is not None and len(worker.busy) < LINES:
                    # Workers take turns, so that the one that has waited longest comes next.
                    self._workers.remove(worker)
                    self._workers.append(worker)
                    return worker, worker.reserve(about)
                self._changed.wait()
        raise self._news()

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _news(self) -> Exception:
        """A copy of the failure, since each stage adds notes to what it catches."""
        assert self._failure is not None
        return copy(self._failure)

    def _keep(self, recipe: Recipe, count: int) -> None:
        workers: list[Worker] = []
        with ExitStack() as resources:
            try:
                setup = Shelf(new_file(resources))
                setup.put(self._packed(recipe))
                for number in range(1, count + 1):
                    workers.append(Worker(f"worker process {number} of {count}", setup, resources))
            except Exception as error:
                self._fail(error)
            with self._changed:
                self._workers = workers.copy()
                self._changed.notify_all()
            self._dismissed.wait()
            self._end(workers)
        atexit.unregister(self.end)

    def _packed(self, recipe: Recipe) -> list[memoryview]:
        try:
            pieces, self._classes = pack((recipe, sys.argv, torch.get_default_dtype()), (), lasting=True)
        except Exception as error:
            roots = {
                "reader": recipe.reader,
                "transforms": recipe.transforms,
                "collate_fn": recipe.collate_fn,
            }
            raise unpicklable(roots, error, _REMEDY) from None
        return pieces

    def _end(self, workers: list[Worker]) -> None:
        self._fail(RuntimeError(STOPPED))
        now = time.monotonic()
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.end(now, self._haste.patience(PATIENCE))
        # A descriptor that is closed under a call might come to mean another file.
        with self._changed:
            self._changed.wait_for(lambda: not any(worker.busy for worker in workers))
