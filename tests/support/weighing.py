"""The resident memory of loaders with large samples and a slow consumer, on any number of ranks."""

import ctypes
import gc
import itertools
import logging
import time
from contextlib import suppress

import numpy as np
import trio

from headrace.pipeline import _buffers
from headrace.stages import Loader
from headrace.stages import transforms as T
from headrace.store import DataStore, world
from headrace.store._samples import _preload

from . import census

FULL_SIZE = 100_000_000
#: In samples: what the loader may prefetch, and what a store may keep.
MEMORY, STORED = 8, 3
#: The bound in docs/concepts/resources.md, in batches, which here have one sample on each rank.
BOUND = 2 * MEMORY + 10 + 2**28 / FULL_SIZE
_M_MMAP_THRESHOLD = -3


class Large:
    """It mostly waits, which is when tuning adds calls."""

    thread_safe = True

    def __init__(self, size, length=10_000):
        self.size, self.length = size, length

    def __len__(self):
        return self.length

    def sample(self, index):
        return np.full((1, 1000, self.size // 1000), index % 251, np.uint8)

    def __getitem__(self, index):
        time.sleep(0.002)
        return self.sample(index)


class Awaited(Large):
    async def __getitem__(self, index):
        await trio.sleep(0.002)
        return self.sample(index)


class Batched(Large):
    def read(self, indices):
        time.sleep(0.002)
        return {"samples": np.stack([self.sample(index) for index in indices])}


class Stream:
    thread_safe = True

    def __init__(self, size):
        self.samples = Large(size)

    def __iter__(self):
        return map(self.samples.sample, itertools.count())


def cases(size):
    """By name: the data, the loader's options, and what its bound has beyond the usual, in samples."""

    def store(mode="lazy", **options):
        return {"store": DataStore(mode, memory=STORED * (size + 100), **{"spill": False} | options)}

    few, exchange = 8 * world().size, 12 * (world().size > 1)
    return {
        "plain": (Large(size), {}, 0),
        "async": (Awaited(size), {}, 0),
        "batched": (Batched(size), {}, 0),
        "workers by hand": (Batched(size), {"workers": 16}, 2 * 16),
        "least memory": (Large(size), {"memory": 1}, -2 * MEMORY),
        "growing transform": (Large(size // 4), {"transforms": [T.RandomHorizontalFlip(), T.ToFloat()]}, 0),
        "skip_bad": (Large(size), {"skip_bad": 1}, 0),
        "lazy store": (Large(size), store(), STORED + exchange),
        "spilling store": (Large(size, few), store(spill="spill"), STORED + exchange),
        "preloaded store": (Awaited(size), store("preload"), STORED + exchange),
        "node store": (Large(size, few), store("node"), STORED * world().size),
        "stream": (Stream(size), {"same_stream": "accept"}, 0),
        "shuffled stream": (Stream(size), {"shuffle_buffer": 4, "same_stream": "accept"}, 4),
        "processes": (Large(size), {"processes": 1}, 6),
    }


def _in_workers():
    """The shared memory of worker processes, and their peak."""
    total = 0
    for path, target in census.descriptors().items():
        if target.startswith("/memfd:headrace"):
            with suppress(OSError):
                total += path.stat().st_blocks * 512
    return total + sum(census.status("VmHWM", child) for child in census.children())


def weigh(data, options, size, steps, pause, imported=0):
    """The peak above the start, in samples: in the first half of the steps, and in all."""
    _buffers._idle.clear()
    gc.collect()
    census.forget_peak()
    start, peaks = census.status("VmRSS"), []
    with Loader(data, world().size, **{"memory": MEMORY * size} | options) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step, batch in enumerate(itertools.islice(batches, steps)):
            assert batch["samples"].nbytes == size
            # Bursts make the loop wait, so that tuning and the prefetch grow.
            if step % 10 == 9 or step == 0:
                time.sleep(pause)
            if step + 1 in (steps // 2, steps):
                peaks.append((census.status("VmHWM") - start + _in_workers() - imported) / size)
    del loader, batches, batch
    options.clear()
    census.everyones(None)
    Loader(np.zeros(1), 1)  # frees the store
    return peaks


def everything(size, steps, pause, names):
    logging.getLogger("headrace.store").setLevel(logging.ERROR)  # that it is full
    if size < FULL_SIZE:
        # A scale model: the fixed allowances shrink alike, and the C library frees as it does huge blocks.
        _buffers._IDLE_BYTES = _buffers._IDLE_BYTES * size // FULL_SIZE
        _preload._BYTES_UNDER_WAY = _preload._BYTES_UNDER_WAY * size // FULL_SIZE
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)
    gc.freeze()
    weigh(Large(1000), {"store": DataStore()}, 1000, 2, 0)  # loads the code
    found = {}
    for name in names:
        data, options, more = cases(size)[name]
        imported = _worker_at_rest() if "processes" in options else _in_workers()
        found[name] = {"peaks": weigh(data, options, size, steps, pause, imported), "bound": BOUND + more}
    return found


def _worker_at_rest():
    with Loader(Large(1000), world().size, processes=1) as loader:
        next(batches := iter(loader))
        at_rest = _in_workers()
        del batches
    return at_rest
