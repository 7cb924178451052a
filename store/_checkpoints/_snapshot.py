"""Copying a state tree's arrays into a kept buffer. Training pauses for this, and for nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .._ranks._comm import Bytes
from ._encode import Array, Encoded, Spread, copyable, flat_bytes, rows_held
from ._format import Document, array_document

#: Large enough that an fsync per chunk is cheap, small enough to share out among threads and ranks.
CHUNK_BYTES = 8 << 20

#: A tensor's offset, type and shape.
_Place = tuple[int, torch.dtype, torch.Size]
#: What a round sends and receives. New memory for each would fragment the heap, by as much as a rank's share.
_Staging = dict[torch.device, tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Snapshot:
    """One Zarr array, ready to write: its metadata, and this rank's chunks by their index."""

    document: Document
    chunks: dict[int, Bytes]


@dataclass(frozen=True)
class _Share:
    """A rank's chunks of a part, with the memory for each."""

    own: range
    chunk_size: int
    rows: list[torch.Tensor]

    def cut(self, start: int, stop: int, own: range) -> list[tuple[int, int]]:
        """The pieces of that range of the part's bytes which lie in the chunks `own`."""
        size = self.chunk_size
        touched = range(start // size, -(-stop // size)) if start < stop else range(0)
        indices = touched[(own.start - touched.start) % own.step :: own.step]
        return [(max(start, index * size), min(stop, (index + 1) * size)) for index in indices]

    def memory(self, start: int, stop: int) -> torch.Tensor:
        """The place of one of this rank's pieces."""
        index, first = divmod(start, self.chunk_size)
        return self.rows[self.own.index(index)][first : first + stop - start]


class SnapshotBuffer:
    """Memory kept between saves: touching fresh pages costs several times the copy itself."""

    def __init__(self, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        #: The last state's places in it. Making them anew would add a third to the pause.
        self._views: dict[_Place, torch.Tensor] = {}
        self._pinned: list[torch.Tensor] = []
        self._share = _Share(range(0), 1, [])

    def take(self, state: Encoded, attributes: Document, rank: int = 0, ranks: int = 1) -> Snapshot:
        """Copy chunks `rank`, `rank + ranks`, … of `state`. The snapshot holds until the next call."""
        # Zarr pads the last chunk to full size, so the chunks are cut evenly.
        count = -(-state.size // self._chunk_bytes)
        chunk_size = -(-state.size // count) if count else 1
        own = range(rank, count, ranks)
        gpus = {x.device for _, x in state.arrays if isinstance(x, torch.Tensor) and x.is_cuda}
        with torch.inference_mode():
            rows = (self._pinned_rows if gpus else self._plain_rows)(len(own), chunk_size)
            self._share = _Share(own, chunk_size, rows)
            if ranks == 1 and not gpus:
                self._copy_all(state.arrays)
            else:
                for offset, array in state.arrays:
                    _copy_share(array, offset, self._share)
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
        attributes = attributes | {"tensors": state.index, "tree": state.tree}
        chunks = {index: row.numpy() for index, row in zip(own, rows, strict=True)}
        return Snapshot(array_document(state.size, chunk_size, attributes), chunks)

    def collect(self, state: Encoded, gather: Callable[[Any], list[Any]]) -> None:
        """Finish the snapshot just taken with the `spread` tensors. All their ranks call this together."""
        wanted: dict[object, list[range]] = {}
        staging: _Staging = {}
        for offset, spread in state.spread:
            if (group := spread.group) not in wanted:
                # The group may number the ranks in another order.
                wanted[group] = [own for _, own in sorted(gather((group.rank(), self._share.own)))]
            _deal(spread, offset, self._share, wanted[group], staging)

    def _plain_rows(self, count: int, chunk_size: int) -> list[torch.Tensor]:
        if len(self._memory) < count * chunk_size:
            self._memory = torch.zeros(count * chunk_size, dtype=torch.uint8, device="cpu")
            self._views = {}
        return list(self._memory[: count * chunk_size].view(count, chunk_size))

    def _pinned_rows(self, count: int, chunk_size: int) -> list[torch.Tensor]:
        """A block for each chunk, which is nearly a power of two. torch rounds a pinned block up to one."""
        size = 1 << (chunk_size - 1).bit_length()
        self._pinned = [block for block in self._pinned if len(block) >= size]
        while len(self._pinned) < count:
            self._pinned.append(torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=True))
        return [block[:chunk_size] for block in self._pinned[:count]]

    def _copy_all(self, arrays: list[tuple[int, Array]]) -> None:
        """Tensors go in one call, which gives up the GIL once."""
        views, sources = {}, []
        for offset, array in arrays:
            if isinstance(array, torch.Tensor) and array.is_cpu:
                sources.append(source := copyable(array))
                place = offset, source.dtype, source.shape
                view = self._views.get(place)
                views[place] = _viewed_as(source, self._memory[offset:]) if view is None else view
            else:
                _copy_whole(array, self._memory[offset : offset + array.nbytes])
        self._views = views
        if sources:
            torch._foreach_copy_(list(views.values()), sources)


def _viewed_as(source: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return memory[: source.nbytes].view(source.dtype).view(source.shape)


def _copy_whole(array: Array, target: torch.Tensor) -> None:
    if isinstance(array, torch.Tensor):
        source = copyable(array)
        _viewed_as(source, target).copy_(source, non_blocking=source.is_cuda)
    else:
        np.copyto(target.numpy().view(array.dtype).reshape(array.shape), array)


def _copy_share(array: Array, offset: int, share: _Share) -> None:
    if pieces := share.cut(offset, offset + array.nbytes, share.own):
        source = flat_bytes(array)
        for start, stop in pieces:
            _copy_whole(source[start - offset : stop - offset], share.memory(start, stop))


def _deal(spread: Spread, offset: int, share: _Share, wanted: list[range], staging: _Staging) -> None:
    """Send this rank's rows to the ranks whose chunks they lie in, and put what it is sent into its own.

    In each round a rank sends and receives about one chunk for each rank, however large the tensor is.
    """
    rank, ranks, rows = spread.group.rank(), len(wanted), spread.shape[0]
    row_bytes, stride = spread.nbytes // rows, share.chunk_size * share.own.step
    held = [[offset + row * row_bytes for row in rows_held(rows, each, ranks)] for each in range(ranks)]
    source = torch.as_tensor(flat_bytes(spread.own_rows()))
    first, last = held[rank]
    assert len(source) == last - first
    outgoing, incoming = staging.setdefault(source.device, (source.new_empty(0), source.new_empty(0)))

    def exchange(slabs: list[tuple[int, int]]) -> None:
        going = [share.cut(slabs[rank][0], slabs[rank][1], own) for own in wanted]
        coming = [share.cut(start, stop, share.own) for start, stop in slabs]
        sent, received = _room(outgoing, sum(_lengths(going))), _room(incoming, sum(_lengths(coming)))
        torch.cat([source[:0], *(source[a - first : b - first] for a, b in chain(*going))], out=sent)
        dist.all_to_all_single(received, sent, _lengths(coming), _lengths(going), spread.group)
        with torch.inference_mode():
            for start, stop in chain(*coming):
                share.memory(start, stop).copy_(received[: stop - start])
                received = received[stop - start :]

    for done in range(0, held[0][1] - offset, stride):
        exchange([(start + done, min(stop, start + done + stride)) for start, stop in held])


def _room(kept: torch.Tensor, length: int) -> torch.Tensor:
    """It grows by doubling, and its pages are taken only as they are used."""
    if len(kept) < length:
        kept.set_(kept.new_empty(1 << (length - 1).bit_length()))  # type: ignore[call-overload]
    return kept[:length]


def _lengths(pieces_by_rank: list[list[tuple[int, int]]]) -> list[int]:
    return [sum(stop - start for start, stop in pieces) for pieces in pieces_by_rank]
