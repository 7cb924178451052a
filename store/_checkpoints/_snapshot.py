"""Copying a state tree's arrays into a kept buffer. Training pauses for this, and for nothing else."""

from dataclasses import dataclass

import numpy as np
import torch

from .._ranks._collectives import Bytes
from ._encode import Array, Encoded, copyable, flat_bytes
from ._format import Document, array_document

#: Large enough that an fsync per chunk is cheap, small enough to share out among threads and ranks.
CHUNK_BYTES = 8 << 20

#: A tensor's offset, type and shape.
_Place = tuple[int, torch.dtype, torch.Size]


@dataclass(frozen=True)
class Snapshot:
    """One Zarr array, ready to write: its metadata, and this rank's chunks by their index."""

    document: Document
    chunks: dict[int, Bytes]


class SnapshotBuffer:
    """Memory kept between saves: touching fresh pages costs several times the copy itself."""

    def __init__(self, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        #: The last state's places in it. Making them anew would add a third to the pause.
        self._views: dict[_Place, torch.Tensor] = {}

    def take(self, state: Encoded, attributes: Document, rank: int = 0, ranks: int = 1) -> Snapshot:
        """Copy chunks `rank`, `rank + ranks`, … of `state`. The snapshot holds until the next call."""
        # Zarr pads the last chunk to full size, so the chunks are cut evenly.
        count = -(-state.size // self._chunk_bytes)
        chunk_size = -(-state.size // count) if count else 1
        own = range(rank, count, ranks)
        size = len(own) * chunk_size
        gpus = {x.device for _, x in state.arrays if isinstance(x, torch.Tensor) and x.is_cuda}
        with torch.inference_mode():
            if len(self._memory) < size:
                self._memory = torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=bool(gpus))
                self._views = {}
            rows = self._memory[:size].view(len(own), chunk_size)
            if ranks == 1:
                self._copy_all(state.arrays, non_blocking=bool(gpus))
            else:
                for offset, array in state.arrays:
                    _copy_share(array, offset, rows, own)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        attributes = attributes | {"tensors": state.index, "tree": state.tree}
        chunks = dict(zip(own, rows.numpy(), strict=True))
        return Snapshot(array_document(state.size, chunk_size, attributes), chunks)

    def _copy_all(self, arrays: list[tuple[int, Array]], *, non_blocking: bool) -> None:
        """Tensors go in one call, which gives up the GIL once. Only CUDA's copies are waited for later."""
        views, sources = {}, []
        for offset, array in arrays:
            if isinstance(array, torch.Tensor) and (array.is_cuda or array.is_cpu):
                sources.append(source := copyable(array))
                place = offset, source.dtype, source.shape
                view = self._views.get(place)
                views[place] = _viewed_as(source, self._memory[offset:]) if view is None else view
            else:
                _copy_whole(array, self._memory[offset : offset + array.nbytes])
        self._views = views
        if sources:
            torch._foreach_copy_(list(views.values()), sources, non_blocking)


def _viewed_as(source: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return memory[: source.nbytes].view(source.dtype).view(source.shape)


def _copy_whole(array: Array, target: torch.Tensor) -> None:
    if isinstance(array, torch.Tensor):
        source = copyable(array)
        _viewed_as(source, target).copy_(source, non_blocking=source.is_cuda)
    else:
        np.copyto(target.numpy().view(array.dtype).reshape(array.shape), array)


def _copy_share(array: Array, offset: int, rows: torch.Tensor, own: range) -> None:
    """Copy the bytes of `array` that fall in the chunks `own`, each of which has one of `rows`."""
    chunk_size = rows.shape[1]
    touched = range(offset // chunk_size, (offset + array.nbytes - 1) // chunk_size + 1)
    indices = touched[(own.start - touched.start) % own.step :: own.step]
    if not indices:
        return
    source = flat_bytes(array)
    for index in indices:
        start = index * chunk_size - offset
        piece = source[max(start, 0) : start + chunk_size]
        _copy_whole(piece, rows[own.index(index), max(-start, 0) :][: len(piece)])
