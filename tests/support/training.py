"""A small problem for the trainer's tests."""

import json

import numpy as np
import torch
import torch.nn.functional as F

from headrace.stages import Loader
from headrace.trainer import Callback, Model, Trainer


class Rows:
    """A reader of the given columns."""

    #: With the usual eight calls at once, a test's short run would spend its time reading epochs ahead.
    thread_safe = False

    def __init__(self, **columns):
        self.columns = columns

    def __len__(self):
        return len(next(iter(self.columns.values())))

    def read(self, indices):
        return {name: column[indices] for name, column in self.columns.items()}


def points(count, seed=0):
    rng = np.random.default_rng(seed)
    return Rows(samples=rng.normal(size=(count, 4)).astype("float32"), labels=rng.integers(0, 3, count))


def classify(module, batch):
    scores = module(batch["samples"])
    return {
        "loss": F.cross_entropy(scores, batch["labels"], reduction="none"),
        "accuracy": scores.argmax(1) == batch["labels"],
    }


def make_model(step=classify, *, width=8, schedule_by="step", name="model", plain=False):
    """The same network each time; unless `plain`, with dropout and batch norm."""
    torch.manual_seed(1)
    middle = [] if plain else [torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.3)]
    module = torch.nn.Sequential(torch.nn.Linear(4, width), *middle, torch.nn.Linear(width, 3))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return Model(module, step, optimizer=optimizer, scheduler=scheduler, schedule_by=schedule_by, name=name)


def make_trainer(run_dir=None, *callbacks, train=None, validation=None, **options):
    """By default, epochs of three batches: 8, 8 and 5 samples."""
    loaders = {
        "train": Loader(points(21), 8) if train is None else train,
        "validation": Loader(points(11, seed=1), 4) if validation is None else validation,
        "test": Loader(points(7, seed=2), 4, shuffle=False),
    }
    options = {"progress": False, "device": "cpu", **options}
    return Trainer(loaders, run_dir=run_dir, callbacks=callbacks, **options)


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.module.state_dict().items()}


def read_log(run_dir, name="metrics.jsonl"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in (run_dir / name).read_text().splitlines()]


def hooks(**functions):
    """A callback whose hooks are the given functions of the context."""
    return type("Hooks", (Callback,), {name: staticmethod(hook) for name, hook in functions.items()})()


def at(hook, action, **place):
    """A callback that calls `action(context)` in `hook`, when the context's attributes equal `place`."""

    def maybe(context):
        if all(getattr(context, name) == value for name, value in place.items()):
            action(context)

    return hooks(**{hook: maybe})


class Average(Callback):
    """Validates on a moving average of the weights, ends with it, and counts every batch."""

    def __init__(self):
        self.state = {"average": None, "batches": 0}

    def on_train_begin(self, context):
        torch.rand(3)
        if self.state["average"] is None:
            self.state["average"] = context.model.module[0].weight.detach().clone()

    def on_batch_end(self, context):
        self.state["batches"] += 1
        if context.mode == "train":
            self.state["average"].lerp_(context.model.module[0].weight.detach(), 0.5)

    def swap(self, context):
        weight = context.model.module[0].weight
        weight.data, self.state["average"] = self.state["average"], weight.data

    on_evaluate_begin = on_evaluate_end = on_train_end = swap

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
