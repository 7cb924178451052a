"""A simulated GPU, whose work is done late and in stream order. Its memory is the host's."""

from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from threading import RLock, local

import torch
from torch.overrides import TorchFunctionMode

_WRITES = ("copy_", "sub_", "mul_", "div_")


class Stream:
    """Each time that work is queued, it does the next of `progress` pieces of work, if it has as many."""

    def __init__(self, progress=(0,)):
        self._work, self._progress, self._lock = deque(), cycle(progress), RLock()
        self.queued = self.done = self.host_waits = 0

    def queue(self, work):
        with self._lock:
            self._work.append(work)
            self.queued += 1
            self.run_to(min(self.queued, self.done + next(self._progress)))

    def run_to(self, count):
        with self._lock, torch._C.DisableTorchFunction():
            while self.done < count:
                self._work.popleft()()
                self.done += 1


class Event:
    def __init__(self, stream):
        self.stream, self.place = stream, stream.queued

    def query(self):
        return self.stream.done >= self.place

    def synchronize(self):
        self.stream.host_waits += 1
        self.stream.run_to(self.place)


class _Queueing(TorchFunctionMode):
    def __init__(self, stream):
        self._stream = stream

    def __torch_function__(self, function, types, args=(), kwargs=None):
        call = partial(function, *args, **(kwargs or {}))
        if function.__name__ in _WRITES:
            return self._stream.queue(call)
        result = call()
        if function is torch.empty_like:  # it may be memory that holds the right values from before
            result.untyped_storage().fill_(0x5A)
        return result


class LateDevice:
    """Has the methods of the loader's `Cuda`. `read` is a kernel on the loop's stream."""

    device = torch.device("cpu")

    def __init__(self, progress=(0,)):
        self.side, self.compute = Stream(progress), Stream()
        self.pinned_bytes = 0
        self._adopted, self._thread = [], local()

    @contextmanager
    def on_side_stream(self):
        self._thread.stream = self.side
        try:
            with _Queueing(self.side):
                yield
        finally:
            del self._thread.stream

    def pinned(self, nbytes):
        self.pinned_bytes += nbytes
        return torch.empty(nbytes, dtype=torch.uint8)

    def mark(self):
        return Event(getattr(self._thread, "stream", self.compute))

    def adopt(self, tensors, ready):
        self._adopted += tensors
        self.compute.queue(partial(ready.stream.run_to, ready.place))

    def read(self, tensor):
        assert any(tensor is each for each in self._adopted), "its memory could be reused under the reader"
        self.compute.run_to(self.compute.queued)
        return tensor.clone()
