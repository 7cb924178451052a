"""Requests and replies between ranks, point to point, so that no rank depends on what another is doing.

The actor lives on the background loop. It polls and sleeps, and never waits inside the engine.
"""

import itertools
import logging
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio

from ...pipeline._internal import background, clue, is_cancellation
from ._comm import Bytes, Comm, Done, Engine, RankLost, poll_until
from ._wire import Arrival, Inbox, send

_log = logging.getLogger("headrace.ranks")

#: Takes a request. Returns the answer, and any bytes for the places that the asker has ready.
Service = Callable[[Any], Awaitable[tuple[Any, Sequence[Bytes]]]]

#: Each poll takes the GIL from the training thread, so the pause grows while nothing happens.
_SHORTEST_PAUSE = 0.001
#: Its limit while a message is awaited, while samples may be asked for, and otherwise.
_PAUSE_AWAITING, _PAUSE_SERVING, _PAUSE_IDLE = 0.004, 0.016, 0.2
_GROWTH = 2
_SECONDS_TO_STOP = 3.0


@dataclass
class _Question:
    places: Sequence[Bytes]
    answered: trio.Event = field(default_factory=trio.Event)
    answer: Any = None
    failure: BaseException | None = None


class Post:
    def __init__(self, comm: Comm, engine: Engine) -> None:
        self._comm, self._engine = comm, engine
        self._services: dict[int, Service] = {}
        self._questions: dict[int, _Question] = {}
        self._numbers = itertools.count()
        self._tickets = itertools.count()
        self.unsent: deque[Done] = deque()
        self._inbox = Inbox(comm, lambda ticket: getattr(self._questions.get(ticket), "places", None))
        #: The values sent, less those received.
        self._balance = 0
        self._stopped = False
        self._asking = True
        self._urgent = False
        self._starting = threading.Lock()
        self._job: background.Job[None] | None = None
        self._nap = trio.CancelScope()

    def new_number(self) -> int:
        """A service's number, which is the same on all ranks if they make the same services."""
        return next(self._numbers)

    def offer(self, number: int, service: Service, *, urgent: bool = True) -> None:
        """Answer requests for service `number`, which must be offered before any rank asks."""
        self._services[number] = service
        self._urgent |= urgent
        self._start()

    def _start(self) -> None:
        with self._starting:
            self._job = self._job or background.submit(self._serve)

    def withdraw(self, number: int) -> None:
        del self._services[number]

    async def ask(self, rank: int, number: int, request: object, places: Sequence[Bytes] = ()) -> Any:
        """What the service on `rank` returns or raises. After a cancellation, its reply is dropped."""
        if not self._asking:
            raise RuntimeError(
                "this rank has ended its part in the job, so it can ask the others nothing more"
            )
        self._start()
        ticket = next(self._tickets)
        question = self._questions[ticket] = _Question(places)
        self._send(rank, ticket, (number, request, None))
        with clue(lambda: f"rank {rank} has not answered"):
            await question.answered.wait()
        if question.failure is None:
            return question.answer
        try:
            raise question.failure
        finally:
            del question  # or the failure would hold itself, and the asker's loader, until a collection

    def tell(self, rank: int, number: int, request: object) -> None:
        """Like `ask`, but nothing waits for the reply. It may overtake a larger request."""
        if self._asking:
            self._questions[ticket := next(self._tickets)] = _Question(())
            self._send(rank, ticket, (number, request, None))

    def stop_asking(self, seconds: float) -> None:
        """Wait that long for the replies to what has been asked."""
        self._asking, deadline = False, time.monotonic() + seconds
        poll_until(lambda: not self._questions or time.monotonic() > deadline)
        self._questions.clear()

    def stop(self) -> None:
        self._stopped = True
        if self._job is not None:
            self._job.cancel()
            wait([self._job.future], _SECONDS_TO_STOP)

    def drain(self) -> int:
        """After `stop`, drop what has come. Gives the values sent less those received."""
        self._balance -= len(self._inbox.poll())
        return self._balance

    def _send(self, rank: int, ticket: int, message: object, direct: Sequence[Bytes] = ()) -> None:
        if self._stopped:
            return
        self._balance += 1
        self.unsent += send(self._comm, rank, ticket, message, direct)
        self._nap.deadline = min(self._nap.deadline, trio.current_time() + _SHORTEST_PAUSE)

    async def _serve(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                with suppress(RankLost):  # which the roll call ends the job for
                    await self._poll(nursery)
        except BaseException as error:
            if is_cancellation(error):
                raise
            # Other ranks would wait for this one's samples for ever.
            _log.exception("Rank %d can no longer exchange samples, which ends the job.", self._comm.rank)
            self._engine.abort(1)

    async def _poll(self, nursery: trio.Nursery) -> None:
        inbox, pause = self._inbox, _SHORTEST_PAUSE
        while not self._stopped:
            arrived = self._take_in(inbox, nursery)
            if self.unsent or inbox.under_way:
                self._comm.advance()
                arrived |= self._take_in(inbox, nursery)
            while self.unsent and self.unsent[0]():
                self.unsent.popleft()
            awaiting = self._questions or self.unsent or inbox.under_way
            longest = _PAUSE_AWAITING if awaiting else _PAUSE_SERVING if self._urgent else _PAUSE_IDLE
            pause = _SHORTEST_PAUSE if arrived else min(_GROWTH * pause, longest)
            with trio.move_on_after(pause) as self._nap:
                await trio.sleep_forever()

    def _take_in(self, inbox: Inbox, nursery: trio.Nursery) -> bool:
        arrivals = inbox.poll()
        self._balance -= len(arrivals)
        for arrival in arrivals:
            self._deliver(arrival, nursery)
        return bool(arrivals)

    def _deliver(self, arrival: Arrival, nursery: trio.Nursery) -> None:
        ticket, (number, content, failure) = arrival.ticket, arrival.value()
        if number is not None:
            nursery.start_soon(self._answer, arrival.source, ticket, number, content)
        elif (question := self._questions.pop(ticket, None)) is not None:
            question.answer, question.failure = content, failure
            question.answered.set()

    async def _answer(self, rank: int, ticket: int, number: int, request: object) -> None:
        try:
            answer, direct = await self._services[number](request)
            self._send(rank, ticket, (None, answer, None), direct)
        except BaseException as error:
            if is_cancellation(error):
                raise
            self._send(rank, ticket, (None, None, _portable(error, self._comm.rank)))


def _portable(error: BaseException, rank: int) -> BaseException:
    """A copy of `error` that another rank can raise, with the traceback that pickling loses."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
        vars(copy).update(__notes__=list(getattr(error, "__notes__", ())))
    copy.add_note(
        f"raised on rank {rank}, at:\n{''.join(traceback.format_tb(error.__traceback__)[-2:]).rstrip()}"
    )
    return copy
