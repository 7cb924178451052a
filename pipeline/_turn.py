"""One turn for the whole process, for calls that must not overlap though nobody can see what they share.

It is given in the order of asking. A call that waits for a pipeline, or has been given up, stands aside:
others then go on, except for calls on its own object.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ._interruption import LOOK_EVERY, look_up
from ._measuring._meters import Meter

T = TypeVar("T")

_log = logging.getLogger("headrace.pipeline")

#: Seconds for which a call keeps the turn after its run has stopped. It may be slow, and not stuck.
_GRACE = 5.0


class Unwanted(BaseException):
    """Ends an errand that has been dropped, in place of its next call."""


class Errand:
    """Work that a thread does for a stage, and in which it may take the turn."""

    def __init__(self, meter: Meter | None) -> None:
        self.meter = meter
        #: Once it has been dropped, when its call loses the turn.
        self.due = math.inf

    def run(self, function: Callable[[], T]) -> T:
        outer, held = _here.errand, _here.turn
        try:
            _here.errand = self
            return function()
        finally:
            _here.errand = outer
            if held is None and _here.turn is not None:  # Ctrl-C came just as it was taken or left
                _here.turn.__exit__()

    def drop(self) -> None:
        self.due = time.monotonic() + _GRACE


class Turn:
    """`with Turn(owner):` goes around a call on `owner`. Inside another, it does not wait."""

    def __init__(self, owner: object = None) -> None:
        self.owner, self.thread, self.errand = owner, threading.get_ident(), _here.errand
        #: Once the call has been given up, when it loses the turn.
        self.due = math.inf
        self.since = 0.0
        self.bell: Any = None

    def __enter__(self) -> None:
        stop_if_unwanted()
        if _here.turn is None:
            try:
                _here.turn = self
                _line.join(self, again=False)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *error: object) -> None:
        if _here.turn is self:
            _line.leave(self)
            _here.turn = None

    @property
    def overdue(self) -> bool:
        return min(self.due, self.errand.due) <= time.monotonic()


class _Line:
    def __init__(self) -> None:
        # Reentrant, since a signal handler may come at any moment.
        self.lock = threading.RLock()
        self.holder: Turn | None = None
        self.waiting: list[Turn] = []
        self.aside: list[Turn] = []

    def join(self, turn: Turn, *, again: bool) -> None:
        """Wait for the turn. A call that comes `again` has begun, so it goes first and cannot be ended."""
        with self.lock:
            self.waiting.insert(0 if again else len(self.waiting), turn)
            self._pass_on()
            if self.holder is turn:
                return
            turn.bell = bell = threading.Lock()
            bell.acquire()
        began = time.monotonic()
        while not bell.acquire(timeout=LOOK_EVERY):
            self._oust_if_overdue()
            if not again:
                stop_if_unwanted()
            look_up(time.monotonic() - began)
        if not again:
            stop_if_unwanted()

    def leave(self, turn: Turn, *, stands_aside: bool = False) -> None:
        with self.lock:
            if self.holder is turn:
                self.holder = None
                if turn.errand.meter is not None:
                    turn.errand.meter.add_turn(time.monotonic() - turn.since)
            for others in (self.waiting, self.aside):
                if turn in others:
                    others.remove(turn)
            if stands_aside:
                self.aside.append(turn)
            self._pass_on()

    def _pass_on(self) -> None:
        for turn in self.waiting if self.holder is None else ():
            if self.aside and turn.owner is not None and self._is_behind_its_own(turn):
                continue
            self.holder, turn.since = turn, time.monotonic()
            self.waiting.remove(turn)
            if turn in self.aside:
                self.aside.remove(turn)
            if turn.due < math.inf:
                turn.due = turn.since + _GRACE
            if (bell := turn.bell) is not None:
                turn.bell = None
                bell.release()
            return

    def _is_behind_its_own(self, turn: Turn) -> bool:
        return any(other.owner is turn.owner and other.thread != turn.thread for other in self.aside)

    def _oust_if_overdue(self) -> None:
        with self.lock:
            if (turn := self.holder) is None or not turn.overdue:
                return
            self.leave(turn, stands_aside=True)
        _log.warning(
            "A call to %s has been given up, but is still running. Further calls to it wait for that one, "
            "and the rest of your code no longer does.",
            getattr(turn.owner, "__name__", type(turn.owner).__name__),
        )

    def on(self, owner: object) -> list[Turn]:
        with self.lock:
            return [x for x in (self.holder, *self.waiting, *self.aside) if x and x.owner is owner]


class _PerThread(threading.local):
    errand = Errand(None)
    turn: Turn | None = None


_here, _line = _PerThread(), _Line()


class StandingAside:
    """Goes around a wait for a pipeline, whose own calls may need the turn that this thread has."""

    def __enter__(self) -> None:
        self._turn = _here.turn
        if self._turn is not None:
            _here.turn = None
            _line.leave(self._turn, stands_aside=True)

    def __exit__(self, *error: object) -> None:
        if self._turn is not None:
            _here.turn = self._turn
            if not self._turn.overdue:
                _line.join(self._turn, again=True)


def stop_if_unwanted() -> None:
    """For a series of calls within one turn."""
    if _here.errand.due < math.inf:
        raise Unwanted


def give_up_on(owner: object, *, at_once: bool = False) -> None:
    """Nobody waits for the present calls on `owner` any more, so they must not keep the turn for ever."""
    due = time.monotonic() + (0 if at_once else _GRACE)
    for turn in _line.on(owner):
        turn.due = min(turn.due, due)


def is_stuck(owner: object) -> bool:
    """Whether `owner` is still in a call that has been given up."""
    return any(turn.since and turn.overdue for turn in _line.on(owner))


def _forget_parent() -> None:
    global _here, _line
    _here, _line = _PerThread(), _Line()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
