"""Telling every rank what the others left out of a batch, so that all know its true size.

It is request and reply, like the store's exchange. One rank gathers the answers for each step. A rank that
is asked about a batch which its own loop is not coming to tries its share out, so any may loop alone.
"""

import math
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import trio

from ...pipeline._internal import background, gather
from ...store import Ranks
from .._data._batch import Delivery
from .._data._unreadable import Skipped
from .._fetching._services import Service
from .._orders import Timeline
from ._indexed_cursor import IndexedCursor
from ._schedule import Position

#: A rank whose own loop has made no batch for this long tries out those that it is asked about.
_IDLE_SECONDS = 2.0
#: Far more than ranks drift apart. A batch that is forgotten is merely tried out again.
_BATCHES_REMEMBERED = 1024


@dataclass
class _Batch:
    own: list[Skipped] = field(default_factory=list)
    own_known: trio.Event = field(default_factory=trio.Event)
    trying: trio.Lock = field(default_factory=trio.Lock)
    everyones: list[list[Skipped]] | None = None
    gathering: trio.Lock = field(default_factory=trio.Lock)


#: A batch. The rank that is asked about it may not have loaded the same state yet.
_Key = tuple[Position, Timeline]
TryOut = Callable[[Position, Timeline], Awaitable[list[Skipped]]]


class SkipsAgreed:
    """The stage's work. All ranks make one together. `try_out` must not refer to it."""

    def __init__(self, ranks: Ranks, cursor: IndexedCursor, try_out: TryOut) -> None:
        self._cursor, self._skips = cursor, _Skips(ranks, self, try_out)

    async def __call__(self, deliveries: list[Delivery]) -> list[Delivery]:
        (delivery,) = deliveries
        key = Position(delivery.epoch, delivery.step), self._cursor.schedule.timeline
        everyones = await background.call(self._skips.report, key, delivery.skipped)
        delivery.global_size -= len(everyones) - len(delivery.skipped)
        delivery.skipped = everyones
        return deliveries


class _Skips(Service):
    def __init__(self, ranks: Ranks, user: SkipsAgreed, try_out: TryOut) -> None:
        self._try_out = try_out
        self._batches: OrderedDict[_Key, _Batch] = OrderedDict()
        self._last_made = -math.inf
        super().__init__(ranks, user, "making a Loader that skips samples")

    async def close(self) -> None:
        for batch in self._batches.values():
            batch.own_known.set()

    async def report(self, key: _Key, own: list[Skipped]) -> list[Skipped]:
        batch, self._last_made = self._batch(key), trio.current_time()
        if batch.own != own:  # on a later pass over the same epoch, a sample has newly failed
            batch.own, batch.everyones = own, None
        batch.own_known.set()
        shares = await self.ask(key[0].step % self._size, (key, True))
        return sorted(
            skipped for rank, share in enumerate(shares) for skipped in (own if rank == self._rank else share)
        )

    async def answer(self, request: tuple[_Key, bool]) -> list[list[Skipped]]:
        """Every rank's skipped samples, or only this one's."""
        key, for_all = request
        batch = self._batch(key)
        if not for_all:
            return [await self._own(key, batch)]
        async with batch.gathering:
            if (everyones := batch.everyones) is None:
                answers = await gather([partial(self.ask, rank, (key, False)) for rank in range(self._size)])
                everyones = batch.everyones = [share for (share,) in answers]
        return everyones

    async def _own(self, key: _Key, batch: _Batch) -> list[Skipped]:
        while not batch.own_known.is_set() and trio.current_time() < self._last_made + _IDLE_SECONDS:
            with trio.move_on_at(self._last_made + _IDLE_SECONDS):
                await batch.own_known.wait()
        async with batch.trying:
            if not batch.own_known.is_set():
                batch.own = await self._try_out(*key)
                batch.own_known.set()
        return batch.own

    def _batch(self, key: _Key) -> _Batch:
        if key not in self._batches:
            self._batches[key] = _Batch()
            if len(self._batches) > _BATCHES_REMEMBERED:
                self._batches.popitem(last=False)
        return self._batches[key]
