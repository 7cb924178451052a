"""Rare classes, a warm-up and averaged weights, in a run that may be killed and started again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from headrace.stages import Loader, Weighted
from headrace.stages import transforms as T
from headrace.trainer import Callback, Checkpoint, Context, Model, Trainer

rng = np.random.default_rng(0)
labels = rng.choice(3, 600, p=[0.9, 0.07, 0.03])
data = {"samples": (np.eye(3, 8)[labels] * 3 + rng.normal(size=(600, 8))).astype("float32"), "labels": labels}
train, held_out = (
    {name: rows[part] for name, rows in data.items()} for part in (slice(400), slice(400, None))
)
members = [np.flatnonzero(train["labels"] == label) for label in range(3)]


def in_equal_numbers(seed: int, epoch: int, step: int) -> Any:
    """An order of your own: the indices of one global batch of 30."""
    draws = np.random.default_rng([seed, epoch, step])
    return np.concatenate([draws.choice(indices, 10) for indices in members])


ORDERS: dict[str, Any] = {
    "weighted": Weighted(1 / np.bincount(train["labels"])[train["labels"]]),
    "own": in_equal_numbers,
}


class Average(Callback):
    """An exponential moving average of the weights. What `state_dict` returns is in every checkpoint."""

    def __init__(self, module: nn.Module) -> None:
        self.weights = {name: values.detach().clone() for name, values in module.named_parameters()}

    def on_batch_end(self, context: Context) -> None:
        if context.mode == "train":
            for name, values in context.model.module.named_parameters():
                self.weights[name] = self.weights[name].to(values.device).lerp(values.detach(), 0.1)

    def state_dict(self) -> dict[str, Any]:
        return self.weights

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights = state


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    scores, truth = module(batch["samples"]), batch["labels"]
    return {"loss": F.cross_entropy(scores, truth, reduction="none"), "accuracy": scores.argmax(1) == truth}


def run(run_dir: str, order: str = "weighted", callbacks: Sequence[Callback] = ()) -> dict[str, torch.Tensor]:
    # A rare sample is drawn many times, and gets new noise each time.
    noise = T.PerSample(
        lambda x, rng: x | {"samples": x["samples"] + rng.normal(0, 0.3, 8).astype("float32")}
    )
    balanced = np.concatenate([np.flatnonzero(held_out["labels"] == label)[:5] for label in range(3)])
    loaders = {
        "train": Loader(train, 30, order=ORDERS[order], transforms=[noise]),
        "validation": Loader(held_out, 30, order=balanced),
    }
    torch.manual_seed(0)
    net = nn.Linear(8, 3)
    optimizer, average = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9), Average(net)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.01, total_iters=20)
    trainer = Trainer(loaders, run_dir=run_dir, callbacks=[average, Checkpoint(steps=10), *callbacks])
    trainer.train(Model(net, step, optimizer=optimizer, scheduler=warm_up, schedule_by="step"), epochs=3)
    return average.weights


if __name__ == "__main__":
    run("runs/imbalanced")
