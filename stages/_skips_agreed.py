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

from ..pipeline import _background as background
from ..pipeline._tasks import gather
from ..store import Ranks
from ._batch import Shipment
from ._schedule import Position
from ._unreadable import Skipped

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


class SkipsAgreed:
    """All ranks make one together."""

    def __init__(self, ranks: Ranks, try_out: Callable[[Position], Awaitable[list[Skipped]]]) -> None:
        assert ranks._post is not None
        self._ranks, self._post = ranks, ranks._post
        self._try_out = try_out
        self._batches: OrderedDict[Position, _Batch] = OrderedDict()
        self._last_made = -math.inf
        self._number = self._post.new_number()
        self._post.offer(self._number, self._serve)
        ranks._meetings.meet("making a Loader that skips samples", None)

    async def __call__(self, shipment: Shipment) -> Shipment:
        (delivery,) = shipment.deliveries
        position = Position(delivery.epoch, delivery.step)
        everyones = await background.call(self._report, position, delivery.skipped)
        delivery.global_size -= len(everyones) - len(delivery.skipped)
        delivery.skipped = everyones
        return shipment

    async def _report(self, position: Position, own: list[Skipped]) -> list[Skipped]:
        batch, self._last_made = self._batch(position), trio.current_time()
        if batch.own != own:  # on a later pass over the same epoch, a sample has newly failed
            batch.own, batch.everyones = own, None
        batch.own_known.set()
        shares = await self._ask(position.step % self._ranks.size, position, True)
        return sorted(
            skipped
            for rank, share in enumerate(shares)
            for skipped in (own if rank == self._ranks.rank else share)
        )

    async def _ask(self, rank: int, position: Position, for_all: bool) -> list[list[Skipped]]:
        if rank == self._ranks.rank:
            return (await self._serve((position, for_all)))[0]
        shares: list[list[Skipped]] = await self._post.ask(rank, self._number, (position, for_all))
        return shares

    async def _serve(self, request: tuple[Position, bool]) -> tuple[list[list[Skipped]], tuple[()]]:
        """Every rank's skipped samples, or only this one's."""
        position, for_all = request
        batch = self._batch(position)
        if not for_all:
            return [await self._own(position, batch)], ()
        async with batch.gathering:
            if (everyones := batch.everyones) is None:
                answers = await gather(
                    [partial(self._ask, rank, position, False) for rank in range(self._ranks.size)]
                )
                everyones = batch.everyones = [share for (share,) in answers]
        return everyones, ()

    async def _own(self, position: Position, batch: _Batch) -> list[Skipped]:
        while not batch.own_known.is_set() and trio.current_time() < self._last_made + _IDLE_SECONDS:
            with trio.move_on_at(self._last_made + _IDLE_SECONDS):
                await batch.own_known.wait()
        async with batch.trying:
            if not batch.own_known.is_set():
                batch.own = await self._try_out(position)
                batch.own_known.set()
        return batch.own

    def _batch(self, position: Position) -> _Batch:
        if position not in self._batches:
            self._batches[position] = _Batch()
            if len(self._batches) > _BATCHES_REMEMBERED:
                self._batches.popitem(last=False)
        return self._batches[position]
