"""The jobs whose files are in tests/fixtures/format_1. A change to what they compute breaks that record.

Their data and first weights are plain arithmetic, so that no other library's generator enters them.
"""

import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from headrace.stages import ByChunk, ByLength, Loader, Weighted, open_data, split, subset
from headrace.stages import transforms as T
from headrace.store import world
from headrace.trainer import Callback, Checkpoint, EarlyStopping, Model, Tournament, Trainer

from .loading import ByBatch, HoledBase
from .streams import Counter
from .training import Rows

STORED = Path(__file__).parents[1] / "fixtures" / "format_1"


def waves(*shape):
    return np.sin(np.arange(np.prod(shape)) ** 1.5).reshape(shape).astype("float32")


def pictures(count):
    return Rows(samples=waves(count, 1, 2, 2), labels=np.arange(count) % 3)


class Diary(Callback):
    """Keeps the batches of this launch, and a state of many kinds."""

    def __init__(self):
        self.batches, self.draws = [], []
        self.state = {"steps": (), "mean": torch.zeros(2, dtype=torch.bfloat16), "seen": {2**60: b""}}

    def on_batch_end(self, context):
        if context.mode == "train":
            self.batches.append(context.batch.indices.tolist())
            self.draws.append([random.random(), np.random.random(), torch.rand(()).item()])
            self.state["steps"] += (context.step,)
            self.state["mean"] += 1
            self.state["seen"][2**60] += b"."

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Largest:
    def reset(self):
        self.values = np.zeros(1)

    def update(self, values):
        self.values = np.maximum(self.values, values.max().item())

    def compute(self):
        return float(self.values[0])

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def network():
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 3), torch.nn.Linear(3, 3))
    torch.nn.utils.vector_to_parameters(torch.from_numpy(waves(27)), module.parameters())
    module.register_buffer("scale", torch.tensor(1.0))
    return module


def classify(module, batch):
    # Half precision would round differently from one processor to the next.
    with torch.autocast("cpu", enabled=False):
        scores = module(batch["samples"]) * module.scale
        return {"loss": F.cross_entropy(scores, batch["labels"], reduction="none")}


def measure(module, batch):
    loss = classify(module, batch)["loss"]
    return {"loss": loss, "largest": loss.detach(), "sum": loss.detach()}


class Freeze(Callback):
    def on_batch_end(self, context):
        if context.mode == "train" and context.step == 2:
            context.model.weights["1.bias"].freeze()
            context.model.module.scale.fill_(0.5)


def train(run_dir, *callbacks, **limits):
    """Epochs of four batches: 6, 6, 6 and 5 samples."""
    from torchmetrics import SumMetric

    module, diary = network(), Diary()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    metrics = {"largest": Largest(), "sum": SumMetric()}
    model = Model(
        module, measure, optimizer=optimizer, scheduler=scheduler, schedule_by="step", metrics=metrics
    )
    augment = [T.RandomCrop(2, padding=1), T.RandomHorizontalFlip()]
    loaders = {
        "train": Loader(pictures(23), 6, seed=5, transforms=augment),
        "validation": Loader(pictures(7), 4, shuffle=False),
    }
    callbacks = [diary, Freeze(), EarlyStopping(patience=9), Checkpoint(keep=1), *callbacks]
    options = {"precision": "float16", "device": "cpu", "progress": False}
    Trainer(loaders, run_dir=run_dir, seed=3, callbacks=callbacks, **options).train(model, **limits)
    state = [list(diary.state["steps"]), diary.state["mean"].tolist(), diary.state["seen"][2**60].decode()]
    return {"batches": diary.batches, "draws": diary.draws, "state": state, "weights": flat(module)}


def compete(run_dir, batches):
    """Two trainers, of which the second learns too slowly. They meet at every other step."""
    ranks, module = world().split(2), network()

    def mutate(model, rng):
        model.optimizer.param_groups[0]["lr"] *= 0.5 + rng.bit_generator.random_raw() / 2**64

    optimizer = torch.optim.SGD(module.parameters(), lr=[0.1, 0.001][ranks.group], momentum=0.5)
    loaders = {mode: Loader(pictures(12), 4, ranks=ranks) for mode in ("train", "tournament")}
    callbacks = [Tournament(steps=2, metrics={"loss": "min"}, mutate=mutate), Checkpoint(steps=1, keep=9)]
    trainer = Trainer(loaders, run_dir=run_dir, callbacks=callbacks, device="cpu", progress=False)
    trainer.train(Model(module, classify, optimizer=optimizer), batches=batches)
    return flat(module)


def flat(module):
    return [value for tensor in module.state_dict().values() for value in tensor.flatten().tolist()]


class Holed(HoledBase, ByBatch):
    pass


class Chunked(ByBatch):
    chunks = (0, 3, 7, 8, 12)


def jitter(sample, rng):
    return {"samples": sample["samples"] + np.float32(rng.bit_generator.random_raw() % 100)}


LOADERS = {
    "shuffled": lambda: Loader(ByBatch(14), 4, seed=1, transforms=[T.PerSample(jitter)]),
    "in order": lambda: Loader(ByBatch(14), 4, shuffle=False, drop_last=True),
    "large": lambda: Loader(ByBatch(5000), 4, seed=2),
    "part": lambda: Loader(split(subset(ByBatch(40), count=20, seed=1), test=0.3, seed=2)["train"], 4),
    "weighted": lambda: Loader(ByBatch(14), 4, order=Weighted(np.arange(14))),
    "by length": lambda: Loader(ByBatch(14), 4, order=ByLength(np.arange(14) % 5, pool=2)),
    "by chunk": lambda: Loader(Chunked(14), 4, order=ByChunk(2)),
    "given": lambda: Loader(ByBatch(14), 4, order=[*range(13, -1, -1)]),
    "skip_bad": lambda: Loader(Holed(14, {3, 9}), 4, skip_bad=2),
    "stream": lambda: Loader(Counter(18), 4, shuffle_buffer=12),
}


def take(loader, count):
    """The first value of each sample in the next batches, across epochs."""
    batches = []
    while len(batches) < count:
        for batch in loader:
            batches.append(batch["samples"][:, 0].int().tolist())
            if len(batches) == count:
                break
    return batches


TABLE = "kind,wing,mass,note\nowl,31.5,450,a\nemu,20,36000,é\nowl,-0.25,470,ccc\n"


def table_values(path, **options):
    reader = open_data(path, **options)
    return {name: np.asarray(column).tolist() for name, column in reader.read(range(len(reader))).items()}
