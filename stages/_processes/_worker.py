"""One worker process, as its parent sees it."""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...pipeline._internal import EXIT_PATIENCE, PATIENCE
from ._fork import Child
from ._shelf import Phase, Shelf, Status, new_memory_file

_log = logging.getLogger("headrace.loader")

#: One request is worked on while the next waits, so that a worker never waits for its parent.
LINES = 2
#: How often a worker that has not answered is looked at. A child of its own may keep its socket open.
_CHECK_SECONDS = 0.25


@dataclass(eq=False)
class Line:
    """A request goes on the shelf and the bell is rung. The reply comes back in the same way."""

    bell: socket.socket
    shelf: Shelf


class Worker:
    """A fork of the thread that makes it."""

    def __init__(self, number: int, serve: Callable[[Status, dict[socket.socket, Shelf]], None]) -> None:
        self._lines: list[Line] = []
        self._overdue, self.asked_at = False, 0.0
        #: What the requests under way are about, the oldest first.
        self.busy: dict[Line, str] = {}
        with ExitStack() as resources, ExitStack() as its_ends:
            self._status = resources.enter_context(closing(Status()))
            shelves = {}
            for _ in range(LINES):
                ours, theirs = socket.socketpair()
                its_ends.enter_context(theirs).setblocking(True)
                resources.enter_context(ours).settimeout(_CHECK_SECONDS)
                shelves[theirs] = shelf = Shelf(new_memory_file())
                resources.callback(os.close, shelf.descriptor)
                self._lines.append(Line(ours, shelf))
            keeps = [
                number for bell, shelf in shelves.items() for number in (bell.fileno(), shelf.descriptor)
            ]
            self.process = Child(partial(serve, self._status, shelves), keeps)
            #: Closes what this side has open.
            self.close = resources.pop_all().close
        self._name = f"worker process {number} (pid {self.process.pid})"

    def reserve(self, about: str) -> Line:
        line = next(line for line in self._lines if line not in self.busy)
        self.busy[line], self.asked_at = about, time.monotonic()
        return line

    def ask(self, line: Line, request: list[memoryview]) -> list[Any] | None:
        """The pieces of its reply. None if it has died or has been dismissed."""
        with suppress(ConnectionError):
            line.shelf.send(request, line.bell)
            while True:
                try:
                    return line.shelf.receive(line.bell)
                except TimeoutError:
                    if 0 < self._status.words[Status.DEADLINE] < 1000 * time.monotonic():
                        self._overdue = True
                        self.process.kill()
                    if self.process.wait() is not None:
                        break
        return None

    def obituary(self) -> str:
        if (code := self.process.wait(PATIENCE)) is None:
            return f"{self._name} has closed its connection. Let the dataset close only its own descriptors."
        fate, remedy = f"exited with status {code}", "Look above for what it printed."
        if code < 0:
            names = {number.value: number.name for number in signal.Signals}
            fate = f"was killed by {names.get(-code, f'signal {-code}')}"
        if self._overdue:
            fate, remedy = (
                "was killed after its timeout",
                "The call could not be interrupted, nor tried again.",
            )
        elif code == -signal.SIGKILL:
            remedy = "Most often the system has run out of memory: pass a lower processes=, or ask for more."
        return f"{self._name} {fate} {self._occupation()}. {remedy}"

    def whereabouts(self) -> str:
        """For a busy worker."""
        return f"{self._name} is stuck {self._occupation()}"

    def _occupation(self) -> str:
        phase, sample = self._status.words[Status.PHASE], self._status.words[Status.SAMPLE]
        requests = {line.shelf.descriptor: about for line, about in self.busy.copy().items()}
        oldest = next(iter(requests.values()))
        if phase != Phase.WORKING:
            return f"{'while starting' if phase < Phase.IDLE else 'while idle'}, before {oldest}"
        about = requests.get(self._status.words[Status.SHELF], oldest)
        return f"while working on {about}" + (f", in reading sample {sample}" if sample >= 0 else "")

    def dismiss(self) -> None:
        """Ask it to leave its reader and end. Whoever waits for a reply wakes up."""
        self._status.words[Status.STOP] = 1
        for line in self._lines:
            with suppress(OSError):
                line.bell.shutdown(socket.SHUT_RDWR)

    def end(self, dismissed: float, patience: float) -> None:
        """Wait for it to end, and kill it if that takes too long."""
        while self.process.wait(0.05) is None:
            calling = self._status.words[Status.PHASE] in (Phase.OPENING, Phase.WORKING)
            if time.monotonic() - dismissed >= (patience if calling else EXIT_PATIENCE):
                self.process.kill()
        if self.process.returncode and self._status.words[Status.PHASE] == Phase.LEAVING:
            _log.warning("The reader's __exit__ failed or took too long in %s.", self._name)
