"""What saving and loading a sharded model add to each rank's peak resident memory."""

import ctypes
import gc
import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from headrace.stages import Loader
from headrace.trainer import Model, Trainer
from headrace.trainer._model._model import model_core
from headrace.trainer._resuming._run_state import RunState
from support.training import hooks, points

_OPTIMIZERS = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam}


def _megabytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def _begin():
    """Freed memory goes back first, or the allocator would hide what is added. Gives a function for that."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _megabytes("VmRSS")
    return lambda: round(_megabytes("VmHWM") - before)


class Block(nn.Module):
    def __init__(self, megabytes, value):
        super().__init__()
        self.weight = nn.Parameter(torch.full((megabytes * 250, 1000), value))

    def forward(self, x):
        return x + self.weight[::100, 0].mean()


def measure(megabytes, blocks, optimizer):
    """The MB added by a save, by a resume up to its first step, and by `weights.load`."""
    added, folder, save = {}, f"run-{blocks}-{optimizer}", RunState.save

    @contextmanager
    def measured(name):
        end = _begin()
        yield
        added.setdefault(name, end())

    def measured_save(run, context):
        with measured("save"):
            save(run, context)
            run.folder.wait()

    def make(value):
        module = nn.Sequential(*(Block(megabytes // blocks, value) for _ in range(blocks)))
        made = _OPTIMIZERS[optimizer](module.parameters(), lr=0.1)
        return Model(
            module, lambda net, batch: net(batch["samples"]).sum(1), optimizer=made, distribution="sharded"
        )

    def trainer(*callbacks, **options):
        loaders = {"train": Loader(points(8), 8)}
        return Trainer(loaders, callbacks=callbacks, progress=False, device="cpu", **options)

    def total(model):
        return model_core(model).layout.squared_norm(model.module.parameters()).item()

    with patch.object(RunState, "save", measured_save):
        trainer(run_dir=folder).train(model := make(1.0), batches=1)
    expected = total(model)
    with measured("weights"):
        model.weights.load(folder)
    del model
    trainer().train(model := make(2.0), batches=0)  # shards it
    end = _begin()

    def resumed(context):
        added["resume"] = end()
        assert total(model) == expected
        context.stop()

    trainer(hooks(on_train_begin=resumed), run_dir=folder).train(model, batches=2)
    return added
