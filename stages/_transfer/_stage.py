"""The transfer stage, and the handing over of its batches."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import torch

from ...pipeline._internal import Threads
from .._data._batch import Delivery
from .._data._tensors import to_tensors
from . import _cuda
from ._backlog import Backlog
from ._sender import CudaSender, Sender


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
        if (arrival := delivery.arrival) is not None:
            # Whatever the loop does with the batch before this one is on its stream by now.
            self._backlog.add(arrival.cuda.mark(), self._latest_bytes)
            self._latest_bytes = delivery.nbytes
            arrival.cuda.adopt(arrival.tensors, arrival.ready)
        if delivery.device != self.device:
            delivery.move_to(self.device)


@asynccontextmanager
async def transferring(
    route: Route, *, ranks: int, collated: bool
) -> AsyncIterator[Callable[[list[Delivery]], Awaitable[list[Delivery]]]]:
    """The transfer stage's work, for one run."""
    # Each run has its own, so a call that outlives a cancelled run shares no buffer with the next run.
    senders: dict[torch.device | None, Sender] = {}

    def finish(deliveries: list[Delivery], device: torch.device | None) -> list[Delivery]:
        if device not in senders:
            cuda = None if device is None else _cuda.cuda_of(device)
            senders[device] = CudaSender(device, cuda) if device and cuda else Sender(device)
        for delivery in deliveries:
            if not collated:
                delivery.batch = {name: to_tensors(column) for name, column in delivery.batch.items()}
            senders[device].send(delivery)
            delivery.batch = (delivery.labelled if collated else delivery.as_batch)(delivery.batch, ranks)
        return deliveries

    async def work(deliveries: list[Delivery]) -> list[Delivery]:
        # Wrapping arrays takes less time than a hop to a thread.
        if route.device is None and not any(delivery.owed for delivery in deliveries):
            return finish(deliveries, None)
        return await threads.run(finish, deliveries, route.device)

    async with Threads("transfer", 1) as threads:
        yield work
