"""The transfer to a GPU, on a simulated one."""

import numpy as np
import pytest
import torch
import trio
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from headrace.stages import Loader
from headrace.stages import transforms as T
from headrace.stages._data._tensors import map_tensors
from headrace.stages._internal import core_of
from headrace.stages._transfer import _cuda
from headrace.stages._transfer._ring import Ring
from headrace.stages._transfer._stage import Backlog
from support.late_device import LateDevice
from support.transforms import pixels

#: The name under which loaders reach the simulated device.
GPU = torch.device("meta")
DATA = {"samples": pixels(22, 3, 4, 4), "labels": np.arange(22)}
RECIPE = [T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize([0.4, 0.5, 0.6], 0.3)]


@pytest.fixture
def late(monkeypatch):
    device = LateDevice()
    monkeypatch.setattr(_cuda, "cuda_of", {GPU: device}.get)
    return device


def values(batch, read=torch.clone):
    return map_tensors(lambda tensor: (tensor.dtype, read(tensor).tolist()), batch)


@given(
    sizes=st.lists(st.integers(0, 1500), min_size=1, max_size=12),
    progress=st.lists(st.integers(0, 3), min_size=1, max_size=8),
    buffers=st.integers(1, 4),
    buffer_bytes=st.sampled_from([100, 256, 1024, 4096]),
)
def test_no_pinned_buffer_is_written_before_its_copies_have_finished(sizes, progress, buffers, buffer_bytes):
    device, rng = LateDevice(progress), np.random.default_rng(0)
    ring, arrays = Ring(device, buffers, buffer_bytes), [rng.integers(0, 2**15, n, np.int16) for n in sizes]
    sent = []
    for array in arrays:
        source = array.copy()
        with device.on_side_stream():
            sent.append(ring.upload(torch.from_numpy(source)))
        source[:] = -1
    device.mark().synchronize()
    device.side.run_to(device.side.queued)
    assert [tensor.tolist() for tensor in sent] == [array.tolist() for array in arrays]
    assert device.pinned_bytes <= buffers * buffer_bytes


def test_the_ring_waits_only_for_its_oldest_buffer():
    device = LateDevice()
    ring, done = Ring(device, 3, 256), []
    with device.on_side_stream():
        for _ in range(6):
            ring.upload(torch.zeros(256, dtype=torch.uint8))
            done.append(device.side.done)
    assert done == [0, 0, 0, 1, 2, 3]


GRID = torch.arange(120.0).reshape(2, 3, 4, 5)


@pytest.mark.parametrize(
    "tensor",
    [
        GRID.bfloat16(),
        GRID > 7,
        GRID * 1j,
        GRID[1, 2, 3, 4],
        GRID[:0],
        GRID[1],
        GRID[:, 1:, ::2],
        GRID.permute(2, 0, 3, 1)[::2],
        GRID[:1].expand(3, 3, 4, 5),
        GRID.contiguous(memory_format=torch.channels_last),
    ],
)
def test_any_type_and_layout_arrives_as_torch_would_copy_it(tensor):
    device = LateDevice()
    with device.on_side_stream():
        sent = Ring(device, 2, 100).upload(tensor)
        device.mark().synchronize()
    assert (values(sent), sent.stride()) == (values(tensor), tensor.to("cpu", copy=True).stride())


def nested(samples):
    return {"x": [torch.stack([each["samples"] for each in samples]), ("text", torch.tensor(len(samples)))]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"collate_fn": nested}, {"stages": [dict]}])
def test_kept_batches_are_those_of_the_host_and_the_loop_never_waits(late, options, stream):
    def loader(device):
        rows = ({name: column[row] for name, column in DATA.items()} for row in range(22))
        return Loader(rows if stream else DATA, 4, transforms=RECIPE, device=device, **options)

    with loader(None) as host, loader(GPU) as gpu:
        kept = list(gpu)
        assert late.side.done == late.side.host_waits == late.compute.host_waits == 0
        assert [values(batch, late.read) for batch in kept] == [values(batch) for batch in host]
    assert [(batch.step, batch.global_size) for batch in kept[-2:]] == [(4, 4), (5, 2)]


def test_peek_and_open_hand_over_too(late):
    async def epoch(loader):
        async with loader.open() as batches:
            return [values(batch, late.read) async for batch in batches]

    expected = [values(batch) for batch in Loader(DATA, 8, transforms=RECIPE)]
    loader = Loader(DATA, 8, transforms=RECIPE, device=GPU)
    assert values(loader.peek(), late.read) == expected[0]
    assert trio.run(epoch, loader) == expected


def test_a_peek_at_a_stream_copies_its_batch_on_the_loops_stream(late):
    with Loader(iter(range(8)), 4, device=GPU) as loader:
        loader.peek()
        assert late.compute.queued == 1
        assert [late.read(batch["samples"]).tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_stream_that_was_peeked_at_on_the_host_goes_on_through_the_side_stream(late):
    with Loader(iter(range(200)), 2) as loader:
        loader.peek()
        first, *_, last = [delivery.batch["samples"] for delivery in core_of(loader).deliveries(GPU)]
    assert first.device == GPU
    assert late.read(last).tolist() == [198, 199]


def test_an_empty_share_has_the_shapes_and_types_of_a_full_one(late):
    class Holed:
        def __len__(self):
            return 2

        def read(self, indices):
            if 1 in indices:
                raise OSError("a hole")
            return {"samples": DATA["samples"][indices]}

    with Loader(Holed(), 1, shuffle=False, transforms=RECIPE, skip_bad=1, device=GPU) as loader:
        found = [late.read(batch["samples"]) for batch in loader]
    assert [(x.shape, x.dtype) for x in found] == [((n, 3, 4, 4), torch.float32) for n in (1, 0)]


def test_only_bytes_cross_the_bus(late, monkeypatch):
    upload, crossed = Ring.upload, []
    monkeypatch.setattr(Ring, "upload", lambda ring, x: crossed.append(x) or upload(ring, x))
    batch = Loader(DATA["samples"], 8, transforms=RECIPE, device=GPU).peek()
    assert [x.dtype for x in crossed if len(x) == 8] == [torch.uint8]
    assert batch["samples"].dtype == torch.float32


def test_what_the_ring_cannot_carry_is_moved_by_the_loop(late):
    def collate(samples):
        return torch.eye(2).to_sparse(), torch.ones(2, requires_grad=True), torch.tensor([1j]).conj()

    batch = Loader(DATA, 4, collate_fn=collate, device=GPU).peek()
    assert ([x.device for x in batch], batch.step, late.pinned_bytes) == ([GPU] * 3, 0, 0)


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    batch = Loader(DATA, 4, collate_fn=lambda samples: packed, device="meta").peek()
    assert [x.device.type for x in batch] == ["meta", "cpu", "meta", "meta"]


@given(sizes=st.lists(st.integers(0, 60), max_size=30), limit=st.integers(0, 200))
def test_the_loop_waits_only_past_the_limit_and_leaves_the_device_work(sizes, limit):
    device, backlog = LateDevice(), Backlog(limit)
    for count, size in enumerate(sizes, 1):
        device.compute.queue(lambda: None)
        before = device.compute.done
        backlog.add(device.mark(), size)
        done = device.compute.done
        assert sum(sizes[done:count]) <= limit or count - done <= 2
        assert done == before or (sum(sizes[done - 1 : count]) > limit and count - done >= 2)


def test_a_loop_cannot_run_further_ahead_of_the_device_than_memory_allows(late):
    with Loader(np.zeros((40, 1000), np.uint8), 1, device=GPU, memory=20_000) as loader:
        behind = [late.compute.queued - late.compute.done for _ in loader]
    assert max(behind) == 6  # five batches of 1,000 bytes, and the one in hand


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_named_at_once():
    with pytest.raises(ValueError, match="device='cuda' needs a GPU"):
        Loader(DATA, 4, device="cuda")
