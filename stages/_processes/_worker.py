"""One worker process, as its parent sees it."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from ...pipeline._internal import EXIT_PATIENCE, PATIENCE
from . import _boot
from ._serve import BELL
from ._shelf import Phase, Shelf, Status, nameless_file

_log = logging.getLogger("headrace.loader")

#: One request is worked on while the next waits, so that a worker never waits for its parent.
LINES = 2
#: How often a worker that has not answered is looked at. A child of its own may keep its socket open.
_CHECK_SECONDS = 0.25
#: With these, a worker that imports MPI would take itself for its parent's rank.
_LAUNCHERS = ("PMI_", "PMIX_", "OMPI_", "MV2_COMM_", "PALS_", "HYDRA_", "TORCHELASTIC_RUN_ID")
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(eq=False)
class Line:
    """A request goes on the shelf and the bell is rung. The reply comes back in the same way."""

    bell: socket.socket
    shelf: Shelf


class Worker:
    """On Linux it is killed when the thread that made it ends. `resources` closes what it has open."""

    def __init__(self, name: str, setup: Shelf, resources: ExitStack) -> None:
        self._lines: list[Line] = []
        self._overdue = False
        #: What the requests under way are about, the oldest first.
        self.busy: dict[Line, str] = {}
        with ExitStack() as its_ends:
            descriptors = [setup.descriptor, new_file(its_ends)]
            self._status = resources.enter_context(Status(descriptors[1]))
            for _ in range(LINES):
                ours, theirs = socket.socketpair()
                its_ends.enter_context(theirs).setblocking(True)
                resources.enter_context(ours).settimeout(_CHECK_SECONDS)
                self._lines.append(Line(ours, Shelf(new_file(resources))))
                descriptors += [theirs.fileno(), self._lines[-1].shelf.descriptor]
            self._process = _spawn(descriptors)
        self._name = f"{name} (pid {self._process.pid})"

    def reserve(self, about: str) -> Line:
        line = next(line for line in self._lines if line not in self.busy)
        self.busy[line] = about
        return line

    def ring_and_wait(self, line: Line) -> bool:
        """Whether a reply lies on the line's shelf. If not, the worker has died or has been dismissed."""
        with suppress(ConnectionError):
            line.bell.send(BELL, getattr(socket, "MSG_NOSIGNAL", 0))
            while True:
                try:
                    return bool(line.bell.recv(1))
                except TimeoutError:
                    if 0 < self._status.words[Status.DEADLINE] < 1000 * time.monotonic():
                        self._overdue = True
                        self._process.kill()
                    if self._process.poll() is not None:
                        break
        return False

    def obituary(self) -> str:
        try:
            code = self._process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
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
            remedy = "Most often the system has run out of memory: use fewer processes, or ask for more."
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
        """Wait for it to end, and kill it if it has nothing to leave or takes too long."""
        limits = {Phase.IMPORTING: 0.0, Phase.OPENING: patience, Phase.WORKING: patience}
        while self._process.poll() is None:
            limit = limits.get(Phase(self._status.words[Status.PHASE]), EXIT_PATIENCE)
            if time.monotonic() - dismissed >= limit:
                self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.05)
        if self._process.returncode and self._status.words[Status.PHASE] == Phase.LEAVING:
            _log.warning("The reader's __exit__ failed or took too long in %s.", self._name)


def new_file(resources: ExitStack) -> int:
    resources.callback(os.close, descriptor := nameless_file())
    return descriptor


def _spawn(descriptors: list[int]) -> "subprocess.Popen[bytes]":
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS)}
    environment |= dict.fromkeys(_THREAD_COUNTS, "1") | {"HEADRACE_MPI": "0"}
    arguments = json.dumps([os.getpid(), __package__, [str(folder) for folder in sys.path], descriptors])
    # The mask is inherited, and protects the worker until it has its handlers.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _boot.IGNORED)
    try:
        command = [sys.executable, "-P", *["-O"] * sys.flags.optimize, _boot.__file__, arguments]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, pass_fds=descriptors)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
