"""Several saves through one buffer, which keeps its views from each to the next."""

from unittest.mock import Mock

import numpy as np
import torch

from headrace.store._checkpoints._encode import Encoded
from headrace.store._checkpoints._snapshot import SnapshotBuffer
from support.states import bits


def check(buffer, tensors):
    state = Encoded("state", tensors)
    data = np.concatenate(list(buffer.take(state, {}).chunks.values()))
    for entry, tensor in zip(state.index.values(), tensors, strict=True):
        assert data[entry["offset"] :][: entry["nbytes"]].tolist() == np.ravel(bits(tensor)).tolist()


def test_a_state_may_change_its_values_shapes_types_and_size():
    buffer, grid = SnapshotBuffer(), torch.arange(24.0).reshape(4, 6)
    waves = torch.complex(grid, grid + 1)
    for tensors in (
        [grid, grid.half()],
        [grid + 1, grid.bfloat16()],
        [grid.T, grid.int()],
        [grid.int(), grid.T],
        [grid, waves, waves.conj(), waves.conj().imag, grid[:1].expand(9, 6), grid > 3],  # it grows
        [grid + 2, waves.conj(), torch.empty(0), waves],
        [grid[0, 1], grid[:, ::2]],
    ):
        check(buffer, tensors)


def test_every_bit_of_a_nan_is_kept():
    """These are signalling NaNs, which a conversion would make quiet."""
    patterns = {torch.float16: 0x7C01, torch.bfloat16: 0x7F81, torch.float32: 0x7F800001}
    patterns |= {torch.float64: 0x7FF0000000000001, torch.complex64: 0x7F8000017F800002}
    tensors = []
    for dtype, pattern in patterns.items():
        nans = torch.from_numpy(np.full((40, 70), pattern, f"i{dtype.itemsize}")).view(dtype)
        assert nans.isnan().all()
        tensors += [nans, nans.T, nans[:, ::2]]
    check(SnapshotBuffer(), tensors)


def test_little_more_is_pinned_than_a_gpus_state_takes(monkeypatch):
    pinned, zeros = [], torch.zeros

    def pinning(size, *, pin_memory=False, **options):
        pinned.extend([1 << (size - 1).bit_length()] * pin_memory)  # as torch rounds it
        return zeros(size, **options)

    buffer, tensors = SnapshotBuffer(1024), [torch.rand(40, 41).T, torch.rand(3), torch.rand(500)]
    monkeypatch.setattr(torch, "zeros", pinning)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    for _ in range(2):
        check(buffer, tensors)
    assert 2**13 < Encoded("state", tensors).size < sum(pinned) <= 2**13 + 1024
