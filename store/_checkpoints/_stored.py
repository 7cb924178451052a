"""Bytes and tensors that stay in a checkpoint's chunks until they are asked for."""

import copy
import math
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from .._ranks._host import usable_memory
from . import _format


def new_bytes(length: int) -> torch.Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")


def check_memory(size: int) -> None:
    if size > _format.MAX_CHUNK_BYTES and size > (memory := usable_memory()):
        raise ValueError(f"it claims {size:,} bytes, more than this machine gives the job ({memory:,})")


class Chunks:
    """One part's chunks. Each is checked whenever it is read, and the latest is kept for its neighbours."""

    def __init__(self, array: Path, size: int, chunk_size: int) -> None:
        self.array, self.size = array, size
        self.count = -(-size // chunk_size)
        self._chunk_size = chunk_size
        self._latest = -1, new_bytes(0)

    def verify_sizes(self) -> None:
        for index in range(self.count):
            _format.verify_chunk_size(_format.chunk_path(self.array, index), self._chunk_size)

    def chunk(self, index: int) -> torch.Tensor:
        if index != self._latest[0]:
            path = _format.chunk_path(self.array, index)
            self._latest = index, torch.from_numpy(_format.read_chunk(path, self._chunk_size))
        return self._latest[1]

    def read(self, offset: int, length: int) -> torch.Tensor:
        """The bytes get memory of their own, so that keeping one tensor does not keep its chunks."""
        target, done = new_bytes(length), 0
        while done < length:
            index, start = divmod(offset + done, self._chunk_size)
            count = min(length - done, self._chunk_size - start)
            target[done : done + count] = self.chunk(index)[start : start + count]
            done += count
        return target


class Stored:
    """A dense tensor of a checkpoint that was found sound. It is read while that checkpoint exists."""

    layout = torch.strided
    is_meta = is_quantized = False

    def __init__(self, chunks: Chunks, offset: int, dtype: torch.dtype, shape: list[int]) -> None:
        self.dtype, self.shape, self.ndim = dtype, torch.Size(shape), len(shape)
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._chunks, self._offset = chunks, offset
        self._whole: torch.Tensor | None = None

    def whole(self) -> torch.Tensor:
        """The same tensor each time, which from then on needs no file."""
        if self._whole is None:
            self._whole = self._read(0, self.shape)
        return self._whole

    def rows(self, start: int, stop: int) -> torch.Tensor:
        """A new tensor with that range of the first dimension."""
        if self._whole is not None:
            return self._whole[start:stop].clone()
        return self._read(start * self.nbytes // self.shape[0], torch.Size([stop - start, *self.shape[1:]]))

    def _read(self, start: int, shape: torch.Size) -> torch.Tensor:
        length = shape.numel() * self.dtype.itemsize
        try:
            check_memory(length)
            with torch.inference_mode(False):
                data = self._chunks.read(self._offset + start, length)
                return data.view(self.dtype).reshape(shape).detach()
        except (_format.Damage, FileNotFoundError, ValueError) as error:
            raise ValueError(
                f"checkpoint {self._chunks.array.parent} was sound when it was opened, but a tensor cannot "
                f"be read from it now: {error}. Leave it in place while it is in use, and start again."
            ) from error


def read_stored(state: Any) -> Any:
    """`state` with each `Stored` in its dicts, lists and tuples read, in their order."""
    if isinstance(state, Stored):
        return state.whole()
    if type(state) in (list, tuple):
        return type(state)(read_stored(item) for item in state)
    if type(state) in (dict, OrderedDict):
        state = copy.copy(state)
        for key, item in state.items():
            state[key] = read_stored(item)
    return state
