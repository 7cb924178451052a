"""Sources with no length."""

import random

import numpy as np
import trio
from torch.utils.data import IterableDataset, get_worker_info


class Counter:
    """Yields `first`, `first` + 1, … in one reused array. It starts over after its end, and can resume."""

    def __init__(self, count, first=0):
        self.count, self.first, self.done = count, first, 0

    def __iter__(self):
        buffer = np.zeros(2, "f4")
        while self.done < self.count:
            buffer[:] = self.first + self.done
            self.done += 1
            yield {"samples": buffer}
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class AsyncCounter(Counter):
    __iter__ = None

    async def __aiter__(self):
        for sample in Counter.__iter__(self):
            await trio.lowlevel.checkpoint()
            yield sample


class Restarting(Counter):
    """Starts over in `__iter__`, unless a state has just been loaded, which takes effect only there."""

    start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        while self.done < self.count:
            self.done += 1
            yield {"samples": np.full(2, self.first + self.done - 1, "f4")}

    def load_state_dict(self, state):
        self.start = state["done"]


def numbers(batch):
    return batch["samples"][:, 0].int().tolist() if batch else []


class Hub(IterableDataset):
    """As Hugging Face's: the epoch orders it, and workers share it out. A loaded state stays for good, and
    counts in its own epoch, or with `forgets_epoch` in all."""

    def __init__(self, count, *, forgets_epoch=False):
        self.count, self.forgets_epoch, self.epoch = count, forgets_epoch, 0
        self.state, self.loaded = {"epoch": 0, "done": 0}, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(self.count)
        if worker := get_worker_info():
            order = order[worker.id :: worker.num_workers]
        counts = self.loaded and (self.forgets_epoch or self.loaded["epoch"] == self.epoch)
        self.state = {"epoch": self.epoch, "done": self.loaded["done"] if counts else 0}
        for number in order[self.state["done"] :]:
            self.state["done"] += 1
            yield {"samples": np.full(2, number, "f4")}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.loaded = state


class Divided(IterableDataset):
    """With the sharding code of torch's manual."""

    def __init__(self, values):
        self.values = values

    def chosen(self):
        return self.values

    def __iter__(self):
        worker, values = get_worker_info(), self.chosen()
        for value in values if worker is None else values[worker.id :: worker.num_workers]:
            yield {"samples": np.float32([value, random.random()])}
