"""The transfer stage, and the handing over of its batches."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import torch

from ...pipeline import Stage
from ...pipeline._internal import OpenedStage, Threads, altered
from .._data._batch import Delivery, Shipment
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


class Transfer:
    """A loader's last stage. Each run keeps the `route` that was set when it was made."""

    def __init__(self, ranks: int, memory: int, *, collated: bool) -> None:
        self._ranks, self._backlog_bytes, self._collated = ranks, memory // 4, collated
        self.aim_at(None)

    def aim_at(self, device: torch.device | None) -> None:
        self.route = Route(device, self._backlog_bytes)

    def stage(self) -> Stage:
        return altered(OpenedStage(lambda: self._opened(self.route), "transfer", 1), capacity=1)

    @asynccontextmanager
    async def _opened(self, route: Route) -> AsyncIterator[Callable[[Shipment], Awaitable[Shipment]]]:
        # Each run has its own, so a call that outlives a cancelled run shares no buffer with the next run.
        senders: dict[torch.device | None, Sender] = {}

        def finish(shipment: Shipment, device: torch.device | None) -> Shipment:
            if device not in senders:
                cuda = None if device is None else _cuda.cuda_of(device)
                senders[device] = CudaSender(device, cuda) if device and cuda else Sender(device)
            for delivery in shipment.deliveries:
                self._finish(delivery, senders[device])
            return shipment

        async def work(shipment: Shipment) -> Shipment:
            # Wrapping arrays takes less time than a hop to a thread.
            if route.device is None and not any(delivery.owed for delivery in shipment.deliveries):
                return finish(shipment, None)
            return await threads.run(finish, shipment, route.device)

        async with Threads("transfer", 1) as threads:
            yield work

    def _finish(self, delivery: Delivery, sender: Sender) -> None:
        if not self._collated:
            delivery.batch = {name: to_tensors(column) for name, column in delivery.batch.items()}
        sender.send(delivery)
        label = delivery.labelled if self._collated else delivery.as_batch
        delivery.batch = label(delivery.batch, self._ranks)
