"""The transfer stage, and the handing over of its batches."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import torch

from ...pipeline._internal import Threads
from .._data._batch import Delivery
from .._data._narrow import wide_bytes, widened
from . import _cuda
from ._cuda import Event
from ._sender import CudaSender, Sender

#: So many batches may be queued however large they are, so that the device has work while the host waits.
_ALWAYS_QUEUED = 2


class Backlog:
    """A loop that never waits for the GPU runs ahead of it, and each batch it drops stays allocated until the
    GPU is done with it. Only past `limit` bytes of those does the loop wait, and only for the oldest."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queued: deque[tuple[Event, int]] = deque()
        self._bytes = 0

    def add(self, computed: Event, nbytes: int) -> None:
        """Note a batch, with an event that follows the loop's work on it."""
        self._queued.append((computed, nbytes))
        self._bytes += nbytes
        while len(self._queued) > _ALWAYS_QUEUED:
            oldest, size = self._queued[0]
            if not oldest.query():  # type: ignore[no-untyped-call]
                if self._bytes <= self._limit:
                    return
                oldest.synchronize()
            self._queued.popleft()
            self._bytes -= size


class Route:
    """Where one run's batches go. None is the host.

    `device` may be changed under a run that cannot start over. What was sent before is then moved again.
    """

    def __init__(self, device: torch.device | None, backlog_bytes: int) -> None:
        self.device = device
        self._backlog = Backlog(backlog_bytes)
        self._latest_bytes = 0

    def hand_over(self, delivery: Delivery) -> None:
        """Make a batch ready for the calling thread, on its current stream."""
        if (finish := delivery.finish) is not None:
            delivery.finish = None
            finish([delivery], None)
        if (arrival := delivery.arrival) is not None:
            # Whatever the loop does with the batch before this one is on its stream by now.
            self._backlog.add(arrival.cuda.mark(), self._latest_bytes)
            self._latest_bytes = delivery.nbytes
            arrival.cuda.adopt(arrival.tensors, arrival.ready)
        if delivery.device != self.device:
            delivery.move_to(self.device)


def finishing(ranks: int, *, collated: bool, narrow: bool = False) -> Callable[..., list[Delivery]]:
    """What makes the batches that a loop gets, on a `device`."""
    # Each run has its own, so a call that outlives a cancelled run shares no buffer with the next run.
    senders: dict[torch.device | None, Sender] = {}

    def finish(deliveries: list[Delivery], device: torch.device | None) -> list[Delivery]:
        if device not in senders:
            cuda = None if device is None else _cuda.cuda_of(device)
            senders[device] = CudaSender(device, cuda) if device and cuda else Sender(device)
        for delivery in deliveries:
            if narrow:
                delivery.nbytes, delivery.batch = wide_bytes(delivery.batch), widened(delivery.batch)
            if not collated:
                delivery.make_tensors()
            senders[device].send(delivery)
            delivery.batch = (delivery.labelled if collated else delivery.as_batch)(delivery.batch, ranks)
        return deliveries

    return finish


@asynccontextmanager
async def transferring(
    route: Route, *, ranks: int, collated: bool, narrow: bool
) -> AsyncIterator[Callable[[list[Delivery]], Awaitable[list[Delivery]]]]:
    """The transfer stage's work, for one run."""
    finish = finishing(ranks, collated=collated, narrow=narrow)

    async def work(deliveries: list[Delivery]) -> list[Delivery]:
        if deliveries[0].finish is not None:
            return deliveries
        # Wrapping arrays takes less time than a hop to a thread.
        if route.device is None and not (narrow or any(delivery.owed for delivery in deliveries)):
            return finish(deliveries, None)
        return await threads.run(finish, deliveries, route.device)

    async with Threads("transfer", 1) as threads:
        yield work
