"""Readers and comparisons for tests of the loader."""

import os
import threading

import numpy as np
import torch
import trio


class ByBatch:
    """Sample i is [i, i + 0.5], with the label i mod 3. It records what it is asked for."""

    def __init__(self, size):
        self.size = size
        self.asked = []

    def __len__(self):
        return self.size

    def read(self, indices):
        self.asked.extend(indices.tolist())
        return {"samples": np.stack([indices, indices + 0.5], 1).astype("f4"), "labels": indices % 3}


class AsyncByBatch(ByBatch):
    async def read(self, indices):
        await trio.lowlevel.checkpoint()
        return super().read(indices)


class BySample:
    def __init__(self, size):
        self.size = size
        self.asked = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.asked.append(index)
        return {"samples": np.array([index, index + 0.5], "f4"), "labels": index % 3}


class AsyncBySample(BySample):
    async def __getitem__(self, index):
        await trio.lowlevel.checkpoint()
        return super().__getitem__(index)


class Guarded:
    """A reader that fails if it is entered twice over, or called while closed or on two threads at once."""

    thread_safe = False

    def __init__(self, size):
        self.size, self.events, self.threads = size, [], set()
        self._calling = threading.Lock()

    @property
    def is_open(self):
        return self.events[-1:] == ["enter"]

    def __enter__(self):
        assert not self.is_open, "entered twice over"
        self.events.append("enter")
        self.threads = {threading.get_ident()}

    def __exit__(self, *error):
        self.events.append("exit")

    def note_call(self):
        assert self.is_open, "called while closed"
        assert self._calling.acquire(blocking=False), "called twice at once"
        self.threads.add(threading.get_ident())
        os.sched_yield()
        self._calling.release()

    def __len__(self):
        return self.size

    def read(self, indices):
        self.note_call()
        return {"samples": indices.astype("f4")}


class GuardedDataset(Guarded):
    read = None

    def __getitem__(self, index):
        self.note_call()
        return np.float32(index)


class GuardedStage(Guarded):
    def __call__(self, batch):
        self.note_call()
        return batch


class HoledBase:
    """Goes before a reader by batch, and makes some of its samples fail."""

    def __init__(self, size, holes):
        super().__init__(size)
        self.holes = holes

    def read(self, indices):
        if self.holes.intersection(indices.tolist()):
            raise OSError("a hole")
        return super().read(indices)


READERS = [ByBatch, AsyncByBatch, BySample, AsyncBySample]


def plain(batch):
    """A batch as plain values, which compare with ==."""
    values = {name: x.tolist() if isinstance(x, torch.Tensor) else x for name, x in batch.items()}
    return batch.epoch, batch.step, batch.indices.tolist(), values


def worker_threads():
    """The threads that actors have started, which leaves out the one that runs Trio."""
    return {x for x in threading.enumerate() if x.name.startswith("headrace-") and x.name != "headrace-loop"}


def check_resumes_everywhere(make_loader, epochs=2):
    """A fresh loader, given the state at any position, yields what the unbroken one went on to yield."""
    with make_loader() as loader:
        states, batches = [loader.state_dict()], []
        for _ in range(epochs):
            for batch in loader:
                batches.append(plain(batch))
                states.append(loader.state_dict())
    for done, state in enumerate(states[:-1]):
        with make_loader() as resumed:
            resumed.load_state_dict(state)
            rest = [plain(batch) for _ in range(state["epoch"], epochs) for batch in resumed]
        assert rest == batches[done:]
