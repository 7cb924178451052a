"""Turning signals into a request to stop at the next step."""

import logging
import os
import signal
import sys
import threading
from typing import Any, NoReturn, Self

from ..store import world
from ..store._ranks._peers import Peers
from ._team import Team

logger = logging.getLogger("headrace.trainer")

#: EX_TEMPFAIL of sysexits.h: the job is unfinished and may be queued again.
_REQUEUE_STATUS = 75
_INTERRUPT_STATUS = 128 + signal.SIGINT


class Signals:
    """While entered on the main thread, notes SIGTERM, SIGUSR1 and SIGINT instead of dying of them."""

    #: Whether one has its handlers in place.
    in_use = False

    def __init__(self) -> None:
        self._own: signal.Signals | None = None
        #: One that reached another trainer of the job.
        self._heard: signal.Signals | None = None
        self._peers: Peers | None = None
        self._outcome_for_all: str | None = None
        self._interrupted = False
        self._previous: dict[signal.Signals, Any] = {}
        self._ending = world()._ending

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._outer_in_use, Signals.in_use = Signals.in_use, True
            for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous:
            Signals.in_use = self._outer_in_use
        for number, handler in self._previous.items():
            # None stands for a handler that was not installed from Python, and cannot be put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def received(self) -> signal.Signals | None:
        """The first signal so far. Among trainers, asking also passes it on or listens for theirs."""
        if self._peers is not None and (number := self._peers.alarm(self._own)):
            self.hear(signal.Signals(number))
        self.hear(self._elsewhere())
        return self._own or self._heard

    def hear(self, received: signal.Signals | None) -> None:
        self._heard = self._heard or received

    def share_with(self, peers: Peers, outcome: str) -> None:
        """From now on, a signal to any trainer of the job stops all. `outcome` is then said for all."""
        self._peers, self._outcome_for_all = peers, outcome

    def exit_if_received(self, team: Team, outcome: str) -> None:
        """Exit on all ranks, with one message and one status, if any has had a signal."""
        doing, leads = "ending training", team.leads
        everyones = team.meet(doing, self.received)
        if (peers := self._peers) is not None:
            everyones, leads = peers.everyone.meet(doing, self.received), peers.everyone.rank == 0
            peers.clear_alarms(doing)
        received = next(filter(None, everyones), None)
        if received is None:
            return
        if leads:
            logger.warning("Stopped by %s %s", received.name, self._outcome_for_all or outcome)
        self._leave(received, tell=leads and peers is None and team.ranks.size < world().size)

    def exit_if_others_have(self) -> None:
        """For a rank that has nothing to save, and waits for a trainer that a signal may have ended."""
        if (received := self._elsewhere()) is not None:
            self._leave(received, tell=False)

    def _elsewhere(self) -> signal.Signals | None:
        """A signal that has ended another trainer of the job, outside a tournament."""
        return self._ending.signal_elsewhere() if self._ending is not None and self._previous else None

    def _leave(self, received: signal.Signals, *, tell: bool) -> NoReturn:
        if received == signal.SIGINT and _interactive():
            raise KeyboardInterrupt
        status = _INTERRUPT_STATUS if received == signal.SIGINT else _REQUEUE_STATUS
        if self._ending is None:
            raise SystemExit(status)
        self._ending.exit_by(received, status, tell=tell)

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                _leave_at_once()
            self._interrupted = True
        self._own = self._own or signal.Signals(number)


def _leave_at_once() -> None:
    if _interactive():
        raise KeyboardInterrupt
    # Unwinding would wait for readers and for the checkpoint writer. A half-written checkpoint is harmless.
    os.write(2, b"\nStopped at once by a second SIGINT, without waiting for a checkpoint.\n")
    os._exit(_INTERRUPT_STATUS)


def _interactive() -> bool:
    # Python's prompt, IPython and Jupyter kernels all define sys.ps1.
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)
