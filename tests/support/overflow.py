"""A reader of ten times `MEMORY`, and a job that is killed and resumed over it."""

import itertools
import json
import os
import signal
from pathlib import Path

import numpy as np

from headrace.stages import Loader
from headrace.store import DataStore, world
from support.scenarios import meet

ROWS, CHUNK, WIDTH, BATCH = 4000, 40, 64, 25
MEMORY = ROWS * WIDTH * 4 // 10


def values(indices):
    return (indices[:, None] + np.arange(WIDTH) / WIDTH).astype("f4")


def decodes(calls, rows=ROWS):
    """How often the mean chunk was touched."""
    return sum(len(np.unique(indices // CHUNK)) for indices in calls) / (rows // CHUNK)


class Counted:
    thread_safe = True

    def __init__(self, size=ROWS):
        self.size, self.chunks, self.calls = size, range(0, size, CHUNK), []

    def __len__(self):
        return self.size

    def read(self, indices):
        self.calls.append(indices)
        return {"samples": values(indices), "labels": indices % 3}


def _loaders():
    memory = MEMORY // world().size
    stores = {"memory": {}, "spill": {"memory": memory}, "passes": {"memory": memory, "spill": False}}
    for name, options in stores.items():
        yield name, Loader(Counted(), BATCH, store=DataStore(**options))


def _taken(batches):
    """The ranks keep in step, as they do in training."""
    taken = []
    for batch in batches:
        assert np.array_equal(batch["samples"], values(batch.indices))
        taken.append(batch.indices.tolist())
        if batch.step % 4 == 0:
            meet()
    return taken


def killed():
    """Each loader is in the middle of its loop when the job dies."""
    loops = []
    for name, loader in _loaders():
        loops.append(iter(loader))
        shares = meet(_taken(itertools.islice(loops[-1], 150)))
        batches = [sorted(itertools.chain(*batch)) for batch in zip(*shares, strict=True)]
        if world().rank == 0:
            Path(f"{name}.json").write_text(json.dumps({"batches": batches, "state": loader.state_dict()}))
    meet()
    os.kill(os.getpid(), signal.SIGKILL)


def resumed():
    found = {}
    for name, loader in _loaders():
        loader.load_state_dict(json.loads(Path(f"{name}.json").read_text())["state"])
        batches = _taken(batch for _ in range(2) for batch in loader)
        meet()
        found[name] = {"batches": batches, "decodes": decodes(loader.dataset.calls)}
    return found
