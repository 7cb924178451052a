"""Sources with no length."""

import numpy as np
import trio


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
