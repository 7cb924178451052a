"""Logging work that takes too long. Waiting for an item or for room is not work, so it is no stall."""

import logging
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import trio

from ._cargo import describe
from ._measuring._meters import Meter, current_meter
from ._tasks import plain_nursery

_log = logging.getLogger("headrace.pipeline")

STALL_SECONDS = 60.0
#: In place of an item's number, while an actor enters its context manager.
STARTING = -1
_MOST_CLUES = 4
#: A watch that wakes this late was suspended with its process, so the item gets as long again to end.
_AFTER_SUSPENSION = 2.0

_Clue = Callable[[], str | None]
_clues: weakref.WeakKeyDictionary[Meter, dict[_Clue, None]] = weakref.WeakKeyDictionary()


@contextmanager
def clue(tell: _Clue) -> Iterator[None]:
    """If the current stage stalls meanwhile, its warning includes what `tell` returns.

    None says that the work only waits for the loop that takes the results, which is no stall.
    """
    meter = current_meter.get()
    clues = {} if meter is None else _clues.setdefault(meter, {})
    clues[tell] = None
    try:
        yield
    finally:
        clues.pop(tell, None)


class Stalls:
    """One actor's items under way. The oldest is logged once it is late, and whenever its age has doubled."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        #: By their numbers, the oldest first: when each was begun, and the item if there is one yet.
        self._under_way: dict[int, tuple[float, Any]] = {}
        self._idle = trio.lowlevel.ParkingLot()

    def begin(self, number: int, now: float, item: Any) -> None:
        self._under_way[number] = now, item
        if self._idle:
            self._idle.unpark()

    def end(self, number: int) -> None:
        del self._under_way[number]

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Goes around an actor's life, which like this ends only by its own `stop`."""
        with trio.CancelScope(shield=True):
            async with plain_nursery() as nursery:
                nursery.start_soon(self._watch)
                yield
                nursery.cancel_scope.cancel()

    async def _watch(self) -> None:
        logged, due = None, STALL_SECONDS
        while True:
            if (number := next(iter(self._under_way), None)) is None:
                await self._idle.park()
                continue
            began, due = self._under_way[number][0], due if number == logged else STALL_SECONDS
            if (now := trio.current_time()) > began + due + _AFTER_SUSPENSION:
                await trio.sleep(_AFTER_SUSPENSION)
            if now >= began + due and number in self._under_way:
                self._warn(number, now - began)
                logged, due = number, 2 * (now - began)
            # Never for longer, since the item may end meanwhile and another may stall.
            await trio.sleep_until(min(began + due, now + STALL_SECONDS))

    def _warn(self, number: int, seconds: float) -> None:
        item = self._under_way[number][1]
        what = "starting" if number == STARTING else f"on item {number}"
        if item is not None:
            what = f"on {describe(item, number)}"
        answers = [tell() for tell in list(_clues.get(self._meter, ()))]
        if set(answers) == {None}:
            return
        told = dict.fromkeys(filter(None, answers))
        clues = "".join(f"; {text}" for text in list(told)[:_MOST_CLUES])
        _log.warning("The stage %r has stalled for %.0f s %s%s.", self._meter.name, seconds, what, clues)
