"""What ranks tell each other whatever their scripts are doing: who has ended, had a signal, or is late.

A thread of its own does this, so it works whatever the script, the loop or torch.distributed is stuck in. A
rank that has waited long asks only the rank before it, and speaks only if that one is at fault. So the cost
per rank does not grow with the job, and one absent rank gives one message.
"""

import logging
import os
import pickle
import signal
import socket
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ._comm import WARN_AFTER_SECONDS, Comm, Done, Engine
from ._own_waits import OwnWaits, torch_operations

_log = logging.getLogger("headrace.ranks")

_TICK = 0.1

#: Names a circle alike on all its ranks.
_Key = tuple[int, ...]


class TimeOuts(NamedTuple):
    """In seconds."""

    #: The wait after which a rank is named.
    warn: float = WARN_AFTER_SECONDS
    #: The same after a signal, since SIGKILL may be about to follow.
    warn_after_signal: float = 10.0
    #: How long another rank's thread may take to answer, and torch to finish what an ended rank had joined.
    answer: float = 5.0
    #: After a connection has broken, how long the launcher and the script have to end this rank themselves.
    lost: float = 30.0


@dataclass(eq=False)
class Circle:
    """The ranks of a communicator, or of a process group of torch's. They are numbered as in the world."""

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

    def is_deserted(self, number: int) -> bool:
        """Whether the rank before this one has ended without starting that operation."""
        return self.roll_call.farewells.get(self.key, number) < number


@dataclass(eq=False)
class Wait:
    circle: Circle
    doing: str
    #: The operation that is waited for.
    number: int
    #: Whether it may rightly be long, so that only a rank that stands still is worth a warning.
    patient: bool = False
    since: float = field(default_factory=time.monotonic)
    rounds: int = 0
    asked_at: float | None = None


class _Answer(NamedTuple):
    started: int
    waits_in: set[_Key]
    idle_seconds: float
    doing: str


class RollCall:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._comm = engine, engine.everyone.dup("roll call")
        self.time_outs = TimeOuts()
        #: When a trainer on this rank last took a batch, and its ranks while a call of it is under way.
        self.pulse = time.monotonic()
        self.team: Circle | None = None
        #: For each circle in which the rank before this one has ended: how many operations it had started.
        self.farewells: dict[_Key, int] = {}
        #: The signal by which another rank has ended, and its exit status.
        self.signal_elsewhere: tuple[signal.Signals, int] | None = None
        self.unsent: list[Done] = []
        self._circles: dict[_Key, Circle] = {}
        self._alike: Counter[object] = Counter()
        self._waits: list[Wait] = []
        #: For each of torch's process groups, the operation that this rank started last and may wait for.
        self._in_torch: dict[object, Wait] = {}
        self._has_ended = False
        self._own_waits = OwnWaits()
        self._asked_around = 0.0
        self._outbox: deque[tuple[int, tuple[object, ...]]] = deque()
        self._balance = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="roll-call", daemon=True)
        self._thread.start()

    def enrol(self, comm: Comm, started: Callable[[], int]) -> Circle:
        """All of a communicator's ranks do this, in the same order."""
        members = comm.members
        key, rank, size = self._new_key(zlib.crc32(np.array(members).data)), comm.rank, comm.size
        onward = [members[(rank + 2**power) % size] for power in range((size - 1).bit_length())]
        self._circles[key] = Circle(key, self, rank == 0, members[rank], members[rank - 1], onward, started)
        return self._circles[key]

    def enrol_torch(self, process_group: Any, ranks: Circle) -> None:
        """Waits inside torch cannot be marked, so they are told from its own count of the operations."""
        if process_group in self._in_torch:
            return
        with suppress(AttributeError, RuntimeError):  # some backends do not count
            started = process_group._get_sequence_number_for_group
            circle = replace(ranks, key=self._new_key(*ranks.key), started=started, alarm=(0, 0))
            self._in_torch[process_group] = Wait(circle, "in torch.distributed", started())
            self._circles[circle.key] = circle

    def _new_key(self, *name: int) -> _Key:
        self._alike[name] += 1
        return *name, self._alike[name]

    @contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        self._waits.append(wait)
        try:
            yield
        finally:
            self._waits.remove(wait)

    def tell_of(self, received: signal.Signals, status: int, *, everyone: bool) -> None:
        """Say that a signal ends this rank, at least to those that `leave` then tells of its end."""
        nexts = {rank for circle in self._circles.values() for rank in circle.onward[:1]}
        for rank in range(self._comm.size) if everyone else nexts:
            self._tell(rank, "signal", received, status)

    def leave(self) -> None:
        """Tell the next rank of each circle how far this one got. If it waits beyond that, it gives up."""
        self._has_ended = True
        for circle in self._circles.values():
            for rank in circle.onward[:1]:
                self._tell(rank, "farewell", circle.key, circle.started())

    def ask_to_abort(self, status: int, message: str) -> None:
        """Have rank 0 end the job. Of several ranks that ask, it gives only the first one's message."""
        self._tell(0, "abort", status, message)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def drain(self) -> int:
        """After `stop`, drop what has come. Gives the messages sent less those received."""
        self._receive()
        return self._balance

    def _tell(self, rank: int, *message: object) -> None:
        self._outbox.append((rank, message))

    def _serve(self) -> None:
        while not self._stopped.wait(_TICK):
            for circle in list(self._circles.values()):
                self._pass_alarm_on(circle)
            waits = self._waits.copy() + self._torch_waits()
            for message in self._receive():
                self._take(waits, *message)
            for wait in waits:
                self._look_into(wait)
            self._own_waits.look()
            if self._has_ended and time.monotonic() > self._asked_around + self.time_outs.answer / 2:
                self._asked_around = time.monotonic()
                self._ask_around(self._comm.rank, torch_operations(), None)
            if (lost_at := self._engine.lost_at) and time.monotonic() > lost_at + self.time_outs.lost:
                self._engine.abort(1, f"Rank {self._comm.rank} has lost another rank, which ends the job.")
            self._send()

    def _send(self) -> None:
        while self._outbox:
            rank, message = self._outbox.popleft()
            self.unsent.append(self._comm.start_note(pickle.dumps(message), rank))
            self._balance += 1

    def _receive(self) -> list[Any]:
        self.unsent = [done for done in self.unsent if not done()]
        messages = [pickle.loads(note) for _, note in self._comm.notes()]
        self._balance -= len(messages)
        return messages

    def _take(self, waits: list[Wait], *message: Any) -> None:
        match message:
            case "abort", status, text:
                self._engine.abort(status, text)
            case "signal", received, status:
                self.signal_elsewhere = self.signal_elsewhere or (received, status)
            case "stuck?", origin, joined, stuck if origin != self._comm.rank:
                # Of the ranks that have ended, only the lowest gets its question back.
                if not self._has_ended or origin < self._comm.rank:
                    self._ask_around(origin, joined, stuck)
            case "stuck?", origin, _, (rank, call):
                news = f"Rank {origin} has ended without taking part, which ends the job."
                self._engine.abort(1, f"Rank {rank} would wait for ever in {call}. {news}")
            case "farewell", key, started:
                self.farewells[key] = started
            case "alarm", key, alarm if circle := self._circles.get(key):
                circle.alarm = max(circle.alarm, alarm, key=lambda alarm: alarm[0])
            case "question", rank, ticket, key:
                self._tell(rank, "answer", ticket, self._answer(key))
            case "answer", ticket, answer:
                for wait in waits:
                    if id(wait) == ticket and wait.asked_at is not None:
                        self._judge(wait, answer)

    def _pass_alarm_on(self, circle: Circle) -> None:
        if (alarm := circle.alarm)[0] > circle.passed_on:
            circle.passed_on = alarm[0]
            for rank in circle.onward:
                self._tell(rank, "alarm", circle.key, alarm)

    def _torch_waits(self) -> list[Wait]:
        """A trainer that takes no batch, starts no operation and has no marked wait may be in its last."""
        waits = []
        for group, wait in self._in_torch.copy().items():
            circle, number = wait.circle, wait.circle.started()
            if self.team is None or self._waits or number != wait.number or self.pulse > wait.since:
                self._in_torch[group] = Wait(circle, wait.doing, number)
                continue
            waits.append(wait)
            # Gloo also counts messages between two ranks, so a lower count alone would prove nothing.
            if circle.is_deserted(number) and time.monotonic() - wait.since > self.time_outs.answer:
                news = f"Rank {circle.before} has ended without taking part, which ends the job."
                self._engine.abort(1, f"Rank {circle.own} would wait for ever while {wait.doing}. {news}")
        return waits

    def _ask_around(self, origin: int, joined: int | None, stuck: tuple[int, str] | None) -> None:
        """A rank that has ended sends this round the job. It goes on only from ranks that can do no more.

        The origin has `joined` that many operations of torch's default group.
        """
        rank = self._comm.rank
        if self._has_ended:
            if any(not x.daemon and x is not threading.main_thread() for x in threading.enumerate()):
                return
        elif call := self._own_waits.call(self.time_outs.answer, joined):
            stuck = stuck or (rank, call)
        else:
            return
        self._tell((rank + 1) % self._comm.size, "stuck?", origin, joined, stuck)

    def _look_into(self, wait: Wait) -> None:
        now, team, first = time.monotonic(), self.team, self.time_outs.warn
        if team is not None and team.alarm[0] == team.calls:
            first = min(first, self.time_outs.warn_after_signal)
        if wait.asked_at is not None:
            if now - wait.asked_at > self.time_outs.answer:
                self._judge(wait, None)
        elif now - wait.since > first * 2**wait.rounds:
            wait.asked_at, wait.rounds = now, wait.rounds + 1
            self._tell(wait.circle.before, "question", self._comm.rank, id(wait), wait.circle.key)

    def _answer(self, key: _Key) -> _Answer:
        waits, circle = self._waits.copy(), self._circles.get(key)
        doing = f"is at work as process {os.getpid()} on {socket.gethostname()}"
        if self._has_ended:
            doing = "has reached the end of its script"
        elif waits:
            doing = f"waits for other ranks while {waits[-1].doing}"
        keys = {wait.circle.key for wait in waits}
        return _Answer(circle.started() if circle else 0, keys, time.monotonic() - self.pulse, doing)

    def _judge(self, wait: Wait, answer: _Answer | None) -> None:
        wait.asked_at, other = None, wait.circle.before
        in_torch = wait in self._in_torch.copy().values()
        waited = f"Rank {self._comm.rank} has waited {time.monotonic() - wait.since:.0f} s while {wait.doing}"
        if answer is None:
            _log.warning(
                "%s. Rank %d does not answer: it has been stopped, its host is down, or it is in a long call "
                "that holds the GIL.",
                waited,
                other,
            )
        elif answer.started < wait.number if in_torch else self._is_at_fault(answer, wait):
            _log.warning("%s. Rank %d has not come: it %s.", waited, other, answer.doing)
        elif wait.circle.leads and wait.rounds > 1 and not (wait.patient or in_torch):
            _log.warning("%s. If no rank has been named, all have come: check the network.", waited)

    def _is_at_fault(self, answer: _Answer, wait: Wait) -> bool:
        if wait.circle.key in answer.waits_in:
            return False
        if wait.patient:
            return not answer.waits_in and answer.idle_seconds > self.time_outs.warn / 2
        return not answer.waits_in or answer.started < wait.number
