"""Turning signals into a request to stop at the next step."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any, NoReturn, Self, TypeVar

from ...pipeline._internal import before_exit, hurry, while_waiting
from ...store import world
from ...store._internal import Circle, Peers, group_of
from ._team import Team

T = TypeVar("T")

logger = logging.getLogger("headrace.trainer")

#: EX_TEMPFAIL of sysexits.h: the job is unfinished and may be queued again.
_REQUEUE_STATUS = 75
_INTERRUPT_STATUS = 128 + signal.SIGINT
#: After a signal, how long a batch is waited for where the run can be saved without it.
_SECONDS_TO_GIVE_UP = 1.0
#: The same where it cannot: short for someone at a terminal, and otherwise under the 30 s that Slurm and
#: Kubernetes allow by default before SIGKILL.
_SECONDS_TO_INTERRUPT, _SECONDS_TO_TERMINATE = 2.0, 20.0
#: What launchers and batch systems send.
_STOPPING = signal.SIGTERM, signal.SIGUSR1


class _GaveUp(BaseException):
    """Leaves the wait for a batch."""


class Signals:
    """While entered on the main thread, notes SIGTERM, SIGUSR1 and SIGINT instead of dying of them."""

    #: Whether one has its handlers in place.
    in_use = False

    def __init__(self, team: Team | None = None) -> None:
        self._team = team
        #: Whether it is entered, and so ends the call when there has been a signal.
        self.listening = False
        #: The ranks that hear at once of each other's signals, in case they are stuck.
        self._circles: list[Circle] = []
        self._stack = ExitStack()
        self._noticed_at: float | None = None
        self._own: signal.Signals | None = None
        #: One that reached another trainer of the job.
        self._heard: signal.Signals | None = None
        self._peers: Peers | None = None
        self._outcome_for_all: str | None = None
        self._interrupted = self._outer_in_use = False
        self._previous: dict[signal.Signals, Any] = {}
        self._ending = (team.group if team and team.several else group_of(world())).job.ending

    def __enter__(self) -> Self:
        self.listening = True
        self._stack.enter_context(while_waiting(self._abandon_if_due))
        if self._team is not None and (circle := self._team.group.training.circle) is not None:
            self._listen_in(circle)
            roll_call = circle.roll_call
            self._stack.callback(setattr, roll_call, "team", roll_call.team)
            roll_call.team = circle
            self.show_life()
        if threading.current_thread() is threading.main_thread():
            self._outer_in_use, Signals.in_use = Signals.in_use, True
            for number in (*_STOPPING, signal.SIGINT):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        self._stack.close()
        if self._previous:
            Signals.in_use = self._outer_in_use
        # After a signal they stay until `exit_if_received`, so that a second one cannot come in between.
        if raised or self._own is None:
            self._put_handlers_back()

    @property
    def received(self) -> signal.Signals | None:
        """The first signal so far. In a tournament, one to any of the trainers counts."""
        circle = self._peers and self._peers.everyone.circle
        if circle and circle.alarm[0] == circle.calls:
            self.hear(signal.Signals(circle.alarm[1]))
        if self._ending is not None:
            self.hear(self._elsewhere())
        return self._own or self._heard

    def show_life(self) -> None:
        """Tell the roll call of a batch, so that it can tell a rank that is busy from one that is stuck."""
        if self._ending is not None:
            self._ending.roll_call.pulse = time.monotonic()

    def hear(self, received: signal.Signals | None) -> None:
        self._heard = self._heard or received

    def share_with(self, peers: Peers, outcome: str) -> None:
        """From now on, a signal to any trainer of the job stops all. `outcome` is then said for all."""
        self._peers, self._outcome_for_all = peers, outcome
        if peers.everyone.circle is not None:
            self._listen_in(peers.everyone.circle)

    def next_unless_stuck(self, batches: Iterator[T]) -> tuple[T | None, bool]:
        """The next batch if there is one, and whether a signal to any rank has ended the wait for it."""
        try:
            with while_waiting(self._give_up_if_due):
                return next(batches, None), False
        except _GaveUp:
            return None, True

    def exit_if_received(self, team: Team, outcome: str) -> None:
        """Exit on all ranks, with one message and one status, if any has had a signal."""
        doing, leads = "ending training", team.leads
        try:
            everyones = team.meet(doing, self.received)
            if (peers := self._peers) is not None:
                everyones, leads = peers.everyone.meet(doing, self.received), peers.everyone.rank == 0
        except BaseException:
            self._put_handlers_back()
            raise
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

    def _put_handlers_back(self) -> None:
        for number, handler in self._previous.items():
            # None stands for a handler that was not installed from Python, and cannot be put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _keep_the_status(self) -> None:
        """Launchers send SIGTERM to all ranks once one has exited, and report a signal before any status."""
        for number in self._previous.keys() & _STOPPING:
            if self._previous[number] in (signal.SIG_DFL, None):
                self._previous[number] = _die_unless_exiting
        if self._previous:
            before_exit(_ignore_stopping)

    def _listen_in(self, circle: Circle) -> None:
        circle.calls += 1
        self._circles.append(circle)
        self._raise_alarm()

    def _raise_alarm(self) -> None:
        for circle in self._circles if self._own else ():
            circle.alarm = circle.calls, self._own or 0

    def _anywhere(self) -> signal.Signals | None:
        """Only a rank that is stuck goes by the alarms. The others stop at a step that they vote on."""
        numbers = (circle.alarm[1] for circle in self._circles if circle.alarm[0] == circle.calls)
        return self.received or next(map(signal.Signals, numbers), None)

    def _give_up_if_due(self, waited: float) -> None:
        if waited > _SECONDS_TO_GIVE_UP and (received := self._anywhere()) is not None:
            self.hear(received)
            hurry()
            raise _GaveUp

    def _abandon_if_due(self, waited: float) -> None:
        """For a wait in the middle of something that cannot be saved."""
        if (received := self._anywhere()) is None:
            return
        self._noticed_at = self._noticed_at or time.monotonic()
        limit = _SECONDS_TO_INTERRUPT if received == signal.SIGINT else _SECONDS_TO_TERMINATE
        if min(waited, time.monotonic() - self._noticed_at) < limit:
            return
        who = f"rank {world().rank}" if world().size > 1 else "it"
        message = (
            f"Stopped by {received.name} without saving, since {who} had waited {waited:.0f} s for data that "
            "it needed first. Starting again goes on from the newest checkpoint, if there is one."
        )
        if self._ending is not None and self._circles:
            self._ending.abort(_status_after(received), message)
        logger.warning(message)
        self._leave(received, tell=True)

    def _elsewhere(self) -> signal.Signals | None:
        """A signal that has ended another trainer of the job, outside a tournament."""
        return self._ending.signal_elsewhere() if self._ending is not None and self._previous else None

    def _leave(self, received: signal.Signals, *, tell: bool) -> NoReturn:
        hurry()
        if received == signal.SIGINT and _interactive():
            self._put_handlers_back()
            raise KeyboardInterrupt
        self._keep_the_status()
        self._put_handlers_back()
        status = _status_after(received)
        if self._ending is None:
            raise SystemExit(status)
        self._ending.exit_by(received, status, tell=tell)

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                self._leave_at_once()
            self._interrupted = True
        self._own = self._own or signal.Signals(number)
        self._raise_alarm()
        hurry()

    def _leave_at_once(self) -> None:
        if _interactive():
            raise KeyboardInterrupt
        # Unwinding would wait for readers and the checkpoint writer. A half-written checkpoint is harmless.
        os.write(2, b"\nStopped at once by a second SIGINT, without waiting for a checkpoint.\n")
        os._exit(_INTERRUPT_STATUS)


def _die_unless_exiting(number: int, frame: FrameType | None) -> None:
    """The default action, for a script that has caught the exit and goes on."""
    error = sys.exception()
    while error is not None and not isinstance(error, SystemExit):
        error = error.__context__
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    # Once the script has ended, what runs was called by the interpreter itself.
    if error is None and frame is not None and frame.f_globals.get("__name__") in ("__main__", "runpy"):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _ignore_stopping() -> None:
    """Python drops its handlers well before the process ends, but what is ignored stays so."""
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)


def _status_after(received: signal.Signals) -> int:
    return _INTERRUPT_STATUS if received == signal.SIGINT else _REQUEUE_STATUS


def _interactive() -> bool:
    # Python's prompt, IPython and Jupyter kernels all define sys.ps1.
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)
