"""Scenarios that one MPI job goes through. Each rank reports what each returned."""

import gc
import itertools
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import torch
import trio

from headrace.pipeline import _background as background
from headrace.stages import ByChunk, Loader, open_data, split
from headrace.stages import transforms as T
from headrace.store import DataStore, world
from headrace.store._internal import group_of, registry
from headrace.store._ranks import _comm
from headrace.trainer import Model, Trainer
from support.loading import AsyncBySample, ByBatch, BySample, HoledBase

RANK, SIZE = world().rank, world().size
STORES = {
    "none": lambda: None,
    "lazy": DataStore,
    "preload": lambda: DataStore("preload"),
    "node": lambda: DataStore("node"),
    "spill": lambda: DataStore(memory=150, spill="spill"),
    "node-spill": lambda: DataStore("node", memory=150, spill="spill"),
    "capped": lambda: DataStore(memory=150, spill=False),
    "node-capped": lambda: DataStore("node", memory=150, spill=False),
}
#: By the number of ranks. With 2 samples, one of three ranks owns none and trains on none.
SAMPLE_COUNTS = {1: [29], 2: [29], 3: [29, 2], 4: [29]}


def together():
    group_of(world()).meetings.meet("testing", None)


class Pictures(ByBatch):
    def read(self, indices):
        labels = super().read(indices)["labels"]
        pixels = (indices[:, None] * 7 + np.arange(16)).astype("u1").reshape(-1, 1, 4, 4)
        return {"samples": pixels, "labels": labels, "text": [f"#{index}" * (index % 4) for index in indices]}


class Holed(HoledBase, Pictures):
    pass


class Chunked(ByBatch):
    @property
    def chunks(self):
        return range(0, self.size, 5)


class Wide(ByBatch):
    """A field that is large enough to land straight in the batch. Reads with sample `odd` are wider still."""

    def __init__(self, size, odd):
        super().__init__(size)
        self.odd = odd

    def read(self, indices):
        rows = np.repeat(indices[:, None].astype("f4"), 40_000 + (self.odd in indices.tolist()), axis=1)
        return {"before": indices.astype("u1"), "samples": rows, "after": indices}


def augmented(reader, batch_size, **options):
    steps = [T.RandomCrop(3, padding=1), T.RandomHorizontalFlip(), T.ToFloat()]
    return Loader(reader, batch_size, seed=5, transforms=steps, **options)


def described(batch):
    values = zip(batch.indices.tolist(), batch["samples"].tolist(), batch["text"], strict=True)
    kind = [list(batch["samples"].shape[1:]), str(batch["samples"].dtype), str(batch["labels"].dtype)]
    return {"at": [batch.epoch, batch.step, batch.global_size], "kind": kind, "rows": list(values)}


def batches():
    return {
        f"{name}-{samples}": [described(batch) for _ in range(2) for batch in loader]
        for name, store in STORES.items()
        for samples in SAMPLE_COUNTS[SIZE]
        for loader in [augmented(Pictures(samples), 7, store=store())]
    }


def stores_and_readers(ranks):
    """Each store meets each kind of reader on one rank and on several, and runs on each number of ranks."""
    kinds = (ByBatch, AsyncBySample, Chunked)
    if ranks == 1:
        return list(itertools.product(STORES, kinds))
    return [(name, kinds[(place + ranks) % 3]) for place, name in enumerate(STORES)]


def asked():
    found = {}
    for name, kind in stores_and_readers(SIZE):
        parts = split(reader := kind(43), validation=0.3)
        with (
            Loader(parts["train"], 13, store=STORES[name]()) as a,
            Loader(parts["validation"], 7, store=STORES[name]()) as b,
        ):
            for batch in (batch for _ in range(3) for loader in (a, b) for batch in loader):
                assert batch["samples"][:, 0].remainder(3).tolist() == batch["labels"].tolist()
        together()
        found[f"{name}-{kind.__name__}"] = list(reader.asked)
    return found


def resumed():
    """Goes on from where the job before, on other ranks, stopped."""
    state = Path("state.json")
    loader = augmented(Pictures(29), 7, store=DataStore())
    if state.exists():
        loader.load_state_dict(json.loads(state.read_text()))
    together()
    taken = []
    while len(taken) < 3:
        for batch in loader:
            taken.append(described(batch))
            if len(taken) == 3:
                break
    if RANK == 0:
        state.write_text(json.dumps(loader.state_dict()))
    return {"batches": taken, "state": loader.state_dict()}


def unruly():
    """Rank 0 peeks, the last rank breaks off, and then rank 0 goes on alone while the others wait."""
    loader = Loader(reader := BySample(60), 6, store=DataStore())
    seen = [loader.peek() for _ in range(3 if RANK == 0 else 0)]
    for batch in loader:
        seen.append(batch)
        if RANK == SIZE - 1:
            break
    if RANK == 0:
        seen += [batch for _ in range(2) for batch in loader]
    together()
    right = all(batch["samples"][:, 0].tolist() == batch.indices.tolist() for batch in seen)
    return {"right": right, "batches": len(seen), "asked": list(reader.asked)}


def in_trio():
    async def main():
        async with loader.open() as epochs:
            return [described(batch) for _ in range(2) async for batch in epochs]

    loader = augmented(Pictures(29), 7, store=DataStore())
    return trio.run(main)


def large():
    """Samples that travel in messages of their own, cut into pieces as those over MPI's limit are."""

    class Large(ByBatch):
        def read(self, indices):
            return {"samples": [np.arange(40_000 * (index % 3), dtype="i4") + index for index in indices]}

    limit, _comm.LARGEST_MESSAGE = _comm.LARGEST_MESSAGE, 100_000
    together()
    with Loader(Large(24), 8, store=DataStore()) as loader:
        right = [
            torch.equal(row, torch.arange(40_000 * (index % 3), dtype=torch.int32) + index)
            for batch in loader
            for row, index in zip(batch["samples"], batch.indices.tolist(), strict=True)
        ]
    for odd in (None, 23):
        with Loader(Wide(24, odd), 8, shuffle=False, store=DataStore()) as loader:
            right += [
                row.unique().tolist() == [index] == [before.item()] == [after.item()]
                for batch in loader
                for before, row, after, index in zip(*batch.values(), batch.indices.tolist(), strict=True)
            ]
    sums = np.full(30_000, RANK + 1.0)
    group_of(world()).training.start_sum(sums, "testing").wait()
    together()
    _comm.LARGEST_MESSAGE = limit
    return {"right": right, "sums": np.unique(sums).tolist()}


def decoded():
    """Whether each image is right, though its pixels were lent from another rank or from shared memory."""
    reader, batches = open_data("pictures"), []
    for mode in ("lazy", "node"):
        with Loader(reader, 5, store=DataStore(mode, decoded=True), transforms=[T.CenterCrop(6)]) as loader:
            batches += [batch for _ in range(2) for batch in loader]
    return [
        np.array_equal(image, reader[index]["samples"][:, 1:7, 2:8])
        for batch in batches
        for image, index in zip(batch["samples"], batch.indices.tolist(), strict=True)
    ]


def holdings():
    """The bytes that this rank keeps, and the stages, for a file that the default store takes in."""
    found = {}
    for name, store in {"auto": "auto", "node": DataStore("node")}.items():
        with Loader(open_data("rows.zarr"), 16, store=store) as loader:
            total = sum(batch["samples"].sum().item() for batch in loader)
        together()
        kept = list(_entries().values())[-1].cache.shelves.used
        found[name] = {"kept": sum(kept), "stages": list(loader.statistics().stages), "total": total}
    return found


def _entries():
    return registry(world())._entries


def freed():
    """A store goes once every rank has dropped it, and until then serves those that have not."""
    loader = Loader(reader := ByBatch(20), 4, store=DataStore())
    gone = weakref.ref(reader)
    del reader
    if RANK > 0:
        del loader
    gc.collect()
    Loader(ByBatch(4), 4)
    served = RANK > 0 or len(list(loader)) == 5
    if RANK == 0:
        loader.close()
        del loader
    together()
    for _ in range(3):
        gc.collect()
        Loader(ByBatch(4), 4).peek()
    return {"served": served, "gone": gone() is None}


def chunk_wise():
    reader = Chunked(600)
    with Loader(reader, 10, order=ByChunk(4), store=DataStore(memory=2400, spill=False), memory=1) as loader:
        order = [batch.indices.tolist() for batch in loader]
    together()
    return {"order": order, "asked": len(reader.asked)}


def collated():
    def collate(samples):
        return {
            "x": torch.stack([torch.from_numpy(x["samples"]) for x in samples]),
            "names": ["a"] * len(samples),
        }

    batch = Loader(BySample(1), 4, collate_fn=collate).peek()
    return [list(batch["x"].shape), batch["names"]]


def loss_scales():
    return [
        batch.loss_scale * batch["samples"][:, 0].mean().nan_to_num().item()
        for batch in Loader(ByBatch(8), 7)
    ]


def refusals():
    odd = RANK == SIZE - 1
    makers = {
        "samples": lambda: Loader(ByBatch(10 + odd), 4),
        "seed": lambda: Loader(ByBatch(10), 4, seed=int(odd)),
        "batch_size": lambda: Loader(ByBatch(10), 4 + odd),
        "store": lambda: Loader(ByBatch(10), 4, store=DataStore() if odd else None),
    }
    found = {}
    for name, make in makers.items():
        try:
            make()
        except ValueError as error:
            found[name] = str(error)
    return found


def remote_error():
    class Broken(ByBatch):
        def read(self, indices):
            if 1 in indices:
                raise KeyError("gone")
            return super().read(indices)

    # Sample 1 is rank 1's to keep, and rank 0's to train on.
    loader = Loader(Broken(8), 1, shuffle=False, store=DataStore())
    try:
        list(loader)
    except KeyError as error:
        return [error.args, error.__notes__]


def failed_request():
    """Whether an asker's frames go without the collector. A request can fail by reaching a freed store."""

    async def ask():
        held = ByBatch(1)
        try:
            await group_of(world()).post.ask((RANK + 1) % SIZE, 10**9, None)
        except KeyError:
            return weakref.ref(held)

    gc.disable()
    try:
        return SIZE == 1 or background.run(ask)() is None
    finally:
        gc.enable()


def skipping():
    found = {}
    for name in ("none", "lazy", "preload", "node"):
        loader = augmented(Holed(29, {3, 4, 20}), 7, store=STORES[name](), skip_bad=3)
        found[name] = {"batches": [described(batch) for batch in loader], "state": loader.state_dict()}
    found["alone"] = [batch.global_size for batch in loader] if RANK == SIZE - 1 else None
    together()
    net = torch.nn.Linear(2, 1)
    torch.nn.init.ones_(net.weight), torch.nn.init.ones_(net.bias)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    model = Model(net, lambda module, batch: module(batch["samples"]).square().mean(), optimizer=optimizer)
    reader = type("Holed", (HoledBase, ByBatch), {})(14, {2, 3, 4, 5, 9})
    trainer = Trainer({"train": Loader(reader, 3, shuffle=False, skip_bad=5)}, progress=False)
    trainer.train(model, epochs=2)
    return found | {"weights": net.weight[0].tolist(), "metrics": trainer.evaluate(model, "train")}


def place():
    child = "from headrace.store import world; print(world().size)"
    return {
        "place": [RANK, SIZE, world().local_rank, world().local_size],
        "alone": len(Loader(ByBatch(9), 9, ranks=world().alone).peek().indices) if RANK == 0 else None,
        "child": subprocess.check_output([sys.executable, "-c", child], text=True)
        if (RANK, SIZE) == (0, 2)
        else None,
        "mpi": "mpi4py.MPI" in sys.modules,
        "threads": torch.get_num_threads(),
    }


def main():
    scenarios = [batches, asked, resumed, unruly, in_trio, large, holdings, freed, chunk_wise, collated]
    scenarios += [decoded, loss_scales, refusals, remote_error, failed_request, skipping, place]
    return {run.__name__: run() for run in scenarios}
