"""The transfer to a real GPU. test_transfer.py has the same rules on a simulated one."""

import numpy as np
import pytest
import torch
import trio

from headrace.stages import Loader
from headrace.stages import transforms as T
from support.gpu import keep_busy, needs_gpu, no_host_sync
from support.loading import plain
from support.transforms import pixels

pytestmark = needs_gpu

DATA = {"samples": pixels(70, 3, 16, 16), "labels": np.arange(70)}
RECIPES = [
    [],
    [T.ToFloat()],
    [T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.7])],
    [T.Scale(0.3), T.Normalize(11, 7)],
]


@pytest.mark.parametrize("workers", ["auto", 0])
@pytest.mark.parametrize("recipe", RECIPES)
def test_batches_have_the_hosts_bits(recipe, workers):
    with Loader(DATA, 8, transforms=recipe) as host:
        expected = [plain(batch) for batch in host]
    with Loader(DATA, 8, transforms=recipe, device="cuda", workers=workers) as loader:
        assert plain(loader.peek()) == expected[0]
        batches = list(loader)
    assert all(value.is_cuda for batch in batches for value in batch.values())
    assert [plain(batch) for batch in batches] == expected


def test_a_stream_through_collate_fn_and_open():
    def collate(samples):
        return {"dense": [torch.tensor(samples)], "sparse": torch.tensor(samples).to_sparse()}

    async def epoch():
        async with Loader(iter(range(5)), 3, collate_fn=collate, device="cuda").open() as batches:
            return [(batch["dense"][0], batch["sparse"].to_dense()) async for batch in batches]

    found = [(tensor.is_cuda, tensor.tolist()) for pair in trio.run(epoch) for tensor in pair]
    assert found == [(True, [0, 1, 2])] * 2 + [(True, [3, 4])] * 2


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("own_stream", [True, False])
def test_a_slow_stream_reads_each_batch_intact(keep, own_stream):
    # 256 MiB in all, so the ring goes round four times.
    rows = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None], (64, 2**22))
    kept, ranges = [], []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        with Loader(rows, 1, shuffle=False, device="cuda") as loader:
            for batch in loader:
                keep_busy()
                ranges.append(torch.stack(batch["samples"].aminmax()))
                kept += [batch["samples"]] * keep
        assert torch.stack(ranges).tolist() == [[n, n] for n in range(64)]
        assert all(bool((samples == n).all()) for n, samples in enumerate(kept))


def test_a_loop_never_waits_for_the_gpu():
    total = torch.zeros((), dtype=torch.int64, device="cuda")
    with Loader(DATA, 8, transforms=RECIPES[2], device="cuda") as loader, no_host_sync():
        for batch in loader:
            total += batch["labels"].sum()
    assert total.item() == DATA["labels"].sum()
