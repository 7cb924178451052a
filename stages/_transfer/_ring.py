"""A few pinned buffers, used in turn. Tensors of any size pass through them in pieces."""

from dataclasses import dataclass

import numpy as np
import torch

from ._cuda import Cuda, Event

_BUFFERS = 4
#: A power of two, since torch rounds pinned memory up to one.
_BUFFER_BYTES = 16 * 2**20
_ALIGNMENT = 256


@dataclass
class _Buffer:
    memory: torch.Tensor
    #: Follows the last copy out of it, from when it is full until it is written again.
    emptied: Event | None = None


class Ring:
    """For one thread at a time, on the side stream.

    The host writes each byte of a buffer once per turn, and begins a turn only when the last one's copies
    have finished. That is the only wait.
    """

    def __init__(self, cuda: Cuda, buffers: int = _BUFFERS, buffer_bytes: int = _BUFFER_BYTES) -> None:
        self._cuda, self._most, self._buffer_bytes = cuda, buffers, buffer_bytes
        #: The last is being filled, and the first has been full for longest.
        self._buffers: list[_Buffer] = []
        self._filled = buffer_bytes

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Queue a copy to new device memory, with the strides that `to` gives. `tensor` is free at once."""
        result = torch.empty_like(tensor, device=self._cuda.device)
        if not tensor.numel():
            return result
        source = _bytes_of(tensor if tensor.stride() == result.stride() else tensor.clone()).numpy()
        target, done = _bytes_of(result), 0
        while done < len(source):
            piece = self._reserve(len(source) - done)
            end = done + len(piece)
            np.copyto(piece.numpy(), source[done:end])  # torch's copy would start a team of threads
            target[done:end].copy_(piece, non_blocking=True)
            done = end
        return result

    def _reserve(self, wanted: int) -> torch.Tensor:
        """Up to `wanted` pinned bytes that no copy is reading."""
        if self._filled >= self._buffer_bytes:
            self._turn()
        piece = self._buffers[-1].memory[self._filled : self._filled + wanted]
        self._filled += -(-len(piece) // _ALIGNMENT) * _ALIGNMENT
        return piece

    def _turn(self) -> None:
        if self._buffers:
            self._buffers[-1].emptied = self._cuda.mark()
        if len(self._buffers) < self._most:
            self._buffers.append(_Buffer(self._cuda.pinned(self._buffer_bytes)))
        else:
            assert self._buffers[0].emptied is not None
            self._buffers[0].emptied.synchronize()
            self._buffers.append(_Buffer(self._buffers.pop(0).memory))
        self._filled = 0


def fits_the_ring(tensor: torch.Tensor) -> bool:
    """Whether it is on the host, and its bytes and strides are all there is to it."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    return not (
        tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    )


def _bytes_of(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
