"""Copying a state tree's arrays into a kept buffer. Training pauses for this, and for nothing else."""

from dataclasses import dataclass

import numpy as np
import torch

from ._encode import Encoded
from ._format import Bytes, Document, array_document

#: Large enough that an fsync per chunk is cheap, small enough to share out among threads and ranks.
CHUNK_BYTES = 8 << 20

# torch cannot copy its bit-level types, so narrow values are copied as integers of their width.
_INTEGERS = {1: torch.uint8, 2: torch.int16}


@dataclass(frozen=True)
class Snapshot:
    """One Zarr array, ready to write: its metadata, and a row of bytes per chunk."""

    document: Document
    chunks: Bytes


class SnapshotBuffer:
    """Memory kept between saves: touching fresh pages costs several times the copy itself."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, state: Encoded, attributes: Document) -> Snapshot:
        """Copy `state`. The snapshot holds until the next call."""
        # Zarr pads the last chunk to full size, so the chunks are cut evenly.
        count = -(-state.size // CHUNK_BYTES)
        chunk_size = -(-state.size // count) if count else 1
        gpus = {array.device for _, array in state.arrays if torch.is_tensor(array) and array.is_cuda}
        with torch.inference_mode():
            if len(self._memory) < count * chunk_size:
                self._memory = torch.zeros(
                    count * chunk_size, dtype=torch.uint8, device="cpu", pin_memory=bool(gpus)
                )
            for offset, array in state.arrays:
                target = self._memory[offset : offset + array.nbytes]
                if isinstance(array, torch.Tensor):
                    _copy_tensor(array, target)
                else:
                    np.copyto(target.numpy().view(array.dtype).reshape(array.shape), array)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        attributes = attributes | {"tensors": state.index, "tree": state.tree}
        chunks = self._memory.numpy()[: count * chunk_size].reshape(count, chunk_size)
        return Snapshot(array_document(state.size, chunk_size, attributes), chunks)


def _copy_tensor(source: torch.Tensor, target: torch.Tensor) -> None:
    if source.itemsize in _INTEGERS:
        source = source.resolve_neg().view(_INTEGERS[source.itemsize])
    target.view(source.dtype).view(source.shape).copy_(source, non_blocking=source.is_cuda)
