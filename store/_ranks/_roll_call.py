"""Naming the rank that keeps others waiting, and spreading word of a signal or of the job's end.

A thread of its own does this, so it works whatever the script, the loop or torch.distributed is stuck in. A
rank that has waited long asks only the rank before it, and speaks only if that one is at fault. So the cost
per rank does not grow with the job, and one absent rank gives one message.
"""

import logging
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ._whereabouts import in_torch_distributed, whereabouts

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Request

_log = logging.getLogger("headrace.ranks")

WARN_AFTER_SECONDS = 60.0
#: The same after a signal, since SIGKILL may be about to follow.
_WARN_AFTER_SIGNAL = 10.0
_SECONDS_TO_ANSWER = 5.0
_TICK = 0.1

_Key = tuple[int, int]


@dataclass(eq=False)
class Circle:
    """The ranks of one communicator. They are numbered as in the world."""

    key: _Key
    roll_call: "RollCall"
    leads: bool
    own: int
    before: int
    #: The ranks 1, 2, 4, … places on. News that each passes to those reaches all, also past a frozen one.
    onward: list[int]
    #: How many operations this rank has started.
    started: Callable[[], int]
    #: How many calls of a trainer have listened for signals here, which is the same on all its ranks.
    calls: int = 0
    #: The latest of those calls in which any rank had a signal, and the signal's number.
    alarm: tuple[int, int] = (0, 0)
    passed_on: int = 0


@dataclass(eq=False)
class Wait:
    circle: Circle
    doing: str
    #: The operation that is waited for. None for one outside MPI.
    number: int | None
    #: Whether it may rightly be long, so that only a rank that stands still is worth a warning.
    patient: bool = False
    since: float = field(default_factory=time.monotonic)
    rounds: int = 0
    asked_at: float | None = None


class _Answer(NamedTuple):
    started: int
    waits_in: set[_Key]
    idle_seconds: float
    ended: bool
    doing: str


class RollCall:
    def __init__(
        self, comm: "Intracomm", on_ending: Callable[[], None], abort: Callable[[int, str], object]
    ) -> None:
        self._comm, self._on_ending, self._abort = comm, on_ending, abort
        self._circles: dict[_Key, Circle] = {}
        self._alike: Counter[int] = Counter()
        self.waits: dict[int, Wait] = {}
        #: When a trainer on this rank last took a batch, and its ranks while a call of it is under way.
        self.pulse = time.monotonic()
        self.team: Circle | None = None
        self.has_ended = False
        #: Whether some rank has said why the job is ending, and is about to end it.
        self.job_is_ending = False
        self._ending_passed_on = False
        #: A status and a message for rank 0 to end the job with. It takes the first that it gets.
        self.last_words: tuple[int, str] | None = None
        self.unsent: list[Request] = []
        self._balance = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="roll-call", daemon=True)

    def enrol(self, comm: "Intracomm", started: Callable[[], int]) -> Circle:
        """All of a communicator's ranks do this, in the same order. The first has all the job's ranks."""
        own, world = comm.Get_group(), self._comm.Get_group()
        members = own.Translate_ranks(list(range(comm.size)), world)
        own.Free()
        world.Free()
        name, rank, size = zlib.crc32(np.array(members).data), comm.rank, comm.size
        self._alike[name] += 1
        onward = [members[(rank + 2**power) % size] for power in range((size - 1).bit_length())]
        key = name, self._alike[name]
        self._circles[key] = Circle(key, self, rank == 0, members[rank], members[rank - 1], onward, started)
        return self._circles[key]

    @contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        self.waits[id(wait)] = wait
        try:
            yield
        finally:
            del self.waits[id(wait)]

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def drain(self) -> int:
        """After `stop`, drop what has come. Gives the messages sent less those received."""
        self._receive()
        return self._balance

    def _serve(self) -> None:
        from mpi4py import MPI

        while not self._stopped.wait(_TICK) and not MPI.Is_finalized():
            for message in self._receive():
                self._take(*message)
            self._pass_news_on()
            self._notice_torch_wait()
            for wait in self.waits.copy().values():
                self._look_into(wait)

    def _send(self, rank: int, *message: object) -> None:
        self._balance += 1
        self.unsent.append(self._comm.isend(message, rank))

    def _receive(self) -> list[Any]:
        self.unsent = [request for request in self.unsent if not request.Test()]
        messages = []
        # The first probe may only fetch what has arrived, for the second to find.
        while message := self._comm.improbe() or self._comm.improbe():
            messages.append(message.recv())
        self._balance -= len(messages)
        return messages

    def _take(self, kind: str, *content: Any) -> None:
        if kind == "ending":
            self.job_is_ending = True
        elif kind == "last words" and not self.job_is_ending:
            self.job_is_ending = True
            self._pass_news_on()
            self._abort(*content)
        elif kind == "alarm" and (circle := self._circles.get(content[0])):
            circle.alarm = max(circle.alarm, content[1], key=lambda alarm: alarm[0])
        elif kind == "question":
            rank, ticket, key = content
            self._send(rank, "answer", ticket, self._answer(key))
        elif kind == "answer" and (wait := self.waits.get(content[0])) and wait.asked_at is not None:
            self._judge(wait, content[1])

    def _pass_news_on(self) -> None:
        circles = list(self._circles.values())
        if self.last_words is not None:
            self._send(0, "last words", *self.last_words)
            self.last_words = None
        if self.job_is_ending and not self._ending_passed_on:
            self._ending_passed_on = True
            self._on_ending()
            for rank in circles[0].onward:
                self._send(rank, "ending")
        for circle in circles:
            if (alarm := circle.alarm)[0] > circle.passed_on:
                circle.passed_on = alarm[0]
                for rank in circle.onward:
                    self._send(rank, "alarm", circle.key, alarm)

    def _notice_torch_wait(self) -> None:
        """Sharded models and GPU gradients wait inside torch, where only the stack shows it."""
        team, pulse = self.team, self.pulse
        if team and time.monotonic() - pulse > WARN_AFTER_SECONDS / 2 and in_torch_distributed():
            if not self.waits:
                self.waits[0] = Wait(team, "in torch.distributed", None, since=pulse)
        elif 0 in self.waits:
            del self.waits[0]

    def _look_into(self, wait: Wait) -> None:
        now, team = time.monotonic(), self.team
        signalled = team is not None and team.alarm[0] == team.calls
        first = min(WARN_AFTER_SECONDS, _WARN_AFTER_SIGNAL) if signalled else WARN_AFTER_SECONDS
        if wait.asked_at is not None:
            if now - wait.asked_at > _SECONDS_TO_ANSWER:
                self._judge(wait, None)
        elif now - wait.since > first * 2**wait.rounds:
            wait.asked_at, wait.rounds = now, wait.rounds + 1
            ticket = 0 if wait is self.waits.get(0) else id(wait)
            self._send(wait.circle.before, "question", self._comm.rank, ticket, wait.circle.key)

    def _answer(self, key: _Key) -> _Answer:
        waits, circle = list(self.waits.copy().values()), self._circles.get(key)
        doing = whereabouts()
        if self.has_ended:
            doing = "has reached the end of its script"
        elif waits:
            doing = f"waits for other ranks while {waits[-1].doing}, and {doing}"
        keys = {wait.circle.key for wait in waits}
        idle = time.monotonic() - self.pulse
        return _Answer(circle.started() if circle else 0, keys, idle, self.has_ended, doing)

    def _judge(self, wait: Wait, answer: _Answer | None) -> None:
        wait.asked_at, other = None, wait.circle.before
        waited = f"Rank {self._comm.rank} has waited {time.monotonic() - wait.since:.0f} s while {wait.doing}"
        if answer is None:
            _log.warning(
                "%s. Rank %d does not answer: it has been stopped, its host is down, or it is in a long call "
                "that holds the GIL.",
                waited,
                other,
            )
        elif answer.ended and wait.number is None:
            self.last_words = 1, f"{waited}. Rank {other} has ended without taking part, which ends the job."
        elif _is_at_fault(answer, wait):
            _log.warning("%s. Rank %d has not come: it %s.", waited, other, answer.doing)
        elif wait.circle.leads and wait.rounds > 1 and not wait.patient:
            _log.warning("%s. If no rank has been named, all have come: check the network.", waited)


def _is_at_fault(answer: _Answer, wait: Wait) -> bool:
    if wait.circle.key in answer.waits_in:
        return False
    if wait.patient:
        return not answer.waits_in and answer.idle_seconds > WARN_AFTER_SECONDS / 2
    return not answer.waits_in or (wait.number is not None and answer.started < wait.number)
