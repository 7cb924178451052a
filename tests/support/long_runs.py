"""Runs that go on for ten times as long, measured in each tenth."""

import gc
import itertools
import time

import numpy as np
import torch

from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.trainer import Callback, Checkpoint, Model, Trainer

from . import census


def reading():
    """The collection that counts the objects is kept out of the times."""
    times = {"cpu": time.process_time(), "wall": time.perf_counter()}
    counts = {"objects": census.objects(), "memory": census.status("VmRSS"), **census.held()}
    return times | counts | {"cpu after": time.process_time(), "wall after": time.perf_counter()}


class Counted:
    """Each sample is fresh memory, so whatever is read ahead shows."""

    thread_safe = True

    def __init__(self, length):
        self.length, self.reads = length, itertools.count()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        next(self.reads)
        return np.full(16_384, index % 7, np.float32)


def slow_consumer(steps):
    """A batch takes the reader well under 0.1 ms, and the consumer 10 ms."""
    reader, readings = Counted(10**7), []
    with Loader(reader, world().size, memory=4 * 2**20) as loader:
        for step, _ in enumerate(itertools.islice(loader, steps), 1):
            time.sleep(0.01)
            if step % (steps // 10) == 0:
                readings.append(reading())
    return {"readings": readings, "bytes ahead": (next(reader.reads) - steps) * 65_536}


class Table:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def read(self, indices):
        return {"samples": np.sin(indices[:, None] * np.arange(8), dtype=np.float32)}


class Measure(Callback):
    def __init__(self, every):
        self.every, self.readings = every, []

    def on_batch_end(self, context):
        if context.mode == "train" and context.step % self.every == 0:
            self.readings.append(reading())


def training(name, steps, epochs):
    """A trainer with a store, logs, validation and checkpoints, for `epochs` epochs of `steps` steps."""
    loaders = {
        "train": Loader(Table(8 * steps), 8, store=DataStore()),
        "validation": Loader(Table(16), 8, shuffle=False),
    }
    module, measure = torch.nn.Linear(8, 1), Measure(steps * epochs // 10)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    model = Model(module, lambda net, batch: {"loss": net(batch["samples"])[:, 0] ** 2}, optimizer=optimizer)
    saving = Checkpoint(steps=max(20, steps * epochs // 200))
    Trainer(loaders, run_dir=name, callbacks=[measure, saving]).train(model, epochs=epochs)
    return measure.readings


def everything(usual_steps, slow_steps):
    gc.freeze()
    return {
        "slow consumer": slow_consumer(slow_steps),
        "ten times the epochs": training("epochs", 20, usual_steps // 2),
        "ten times the data": training("data", 10 * usual_steps, 1),
    }
