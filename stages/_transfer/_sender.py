"""Putting a batch on a device, and doing there the arithmetic that its transforms left."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._data._arithmetic import Operation
from .._data._batch import Delivery
from .._data._devices import on_device
from .._data._tensors import map_tensors
from ._cuda import Cuda, Event
from ._ring import Ring, fits_the_ring


class Sender:
    """For any device, the host included. Each copy has finished when `send` returns."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._operands: dict[tuple[bytes, tuple[int, ...]], torch.Tensor] = {}

    def send(self, delivery: Delivery) -> None:
        delivery.device = self._device
        if self._device is not None:
            delivery.batch = map_tensors(self._copy, delivery.batch)
        for field, operations in delivery.owed.items():
            pixels = delivery.batch[field]
            delivery.batch[field] = floats = self._compute(pixels, operations)
            delivery.nbytes += floats.nbytes - pixels.nbytes

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._device is None else on_device(tensor, self._device)

    def _compute(self, pixels: torch.Tensor, operations: Sequence[Operation]) -> torch.Tensor:
        floats = torch.empty_like(pixels, dtype=torch.float32)
        floats.copy_(pixels)
        for method, operand in operations:
            # Given a number on the host, CUDA would multiply by its reciprocal, which rounds differently.
            if (key := (operand.tobytes(), operand.shape)) not in self._operands:
                self._operands[key] = self._copy(torch.from_numpy(operand))
            getattr(floats, method)(self._operands[key])
        return floats


@dataclass
class Arrival:
    """A batch's tensors that were made on the side stream, and the event that follows their last write."""

    cuda: Cuda
    tensors: list[torch.Tensor]
    ready: Event


class CudaSender(Sender):
    """Only queues the work, on the side stream. `delivery.arrival` says when it will be done."""

    def __init__(self, device: torch.device, cuda: Cuda) -> None:
        super().__init__(device)
        self._cuda, self._ring = cuda, Ring(cuda)
        self._made: dict[int, torch.Tensor] = {}
        self._left_some = False

    def send(self, delivery: Delivery) -> None:
        self._left_some = False
        with self._cuda.on_side_stream():
            super().send(delivery)
            ready = self._cuda.mark()
        made, self._made = self._made, {}
        delivery.arrival = Arrival(self._cuda, list(made.values()), ready)
        if self._left_some:
            delivery.device = None

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if fits_the_ring(tensor):
            return self._note(self._ring.upload(tensor))
        # A sparse tensor, say, cannot be shared between streams, so the loop's own stream will copy it.
        self._left_some = True
        return tensor

    def _compute(self, pixels: torch.Tensor, operations: Sequence[Operation]) -> torch.Tensor:
        del self._made[id(pixels)]  # they never leave the side stream, so they can be freed at once
        return self._note(super()._compute(pixels, operations))

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        self._made[id(tensor)] = tensor
        return tensor
