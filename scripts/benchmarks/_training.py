"""Training LeNet. Every contender reports each epoch's mean loss, and none saves checkpoints."""

import sys
from collections.abc import Iterable, Mapping

import torch
from torch import nn
from torch.nn import functional

from headrace.trainer import Callback, Context, Model, Trainer

from .._training._models import find_recipe
from . import _fashion
from ._fashion import SIDE, Pair, Vectorised
from ._workload import CORES, Contender, Epoch, Facts, Source, Tick, Workload


def lenet(threads: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    recipe = find_recipe("lenet")
    network = recipe.build((1, SIDE, SIDE), 10)
    return network, recipe.optimizer(network.parameters(), lr=recipe.lr)


class _LastEpoch(Callback):
    facts: Facts
    tick: Tick

    def step(self, module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        self.tick(len(batch["labels"]))
        return step(module, batch)

    def on_epoch_end(self, context: Context) -> None:
        if context.epoch > 1 and context.metrics["samples"] != self.facts["samples"]:
            raise RuntimeError(f"epoch {context.epoch} had another number of samples than the one before")
        self.facts = {name: context.metrics[name] for name in ("samples", "loss")}
        self.facts["steps"] = context.step / context.epoch


def step(module: nn.Module, batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"loss": functional.cross_entropy(module(batch["samples"]), batch["labels"])}


def _headrace(source: Source, torch_threads: int) -> Epoch:
    network, optimizer = lenet(torch_threads)
    last = _LastEpoch()
    model = Model(network, last.step, optimizer=optimizer)
    trainer = Trainer(
        {"train": _fashion.augmented(_fashion.OwnReader(source))},
        device="cpu",
        callbacks=[last],
        progress=False,
    )

    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        last.tick = tick
        # After the warm-up it is one call, as in a script, which goes on until the process is ended.
        trainer.train(model, epochs=1 if inspect else sys.maxsize)
        return last.facts

    return epoch


def _plain_loop(batches: Iterable[Pair], torch_threads: int) -> Epoch:
    network, optimizer = lenet(torch_threads)

    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        count, steps, total = 0, 0, 0.0
        for samples, labels in batches:
            optimizer.zero_grad()
            loss = functional.cross_entropy(network(samples), labels)
            torch.autograd.backward(loss)
            optimizer.step()
            count, steps, total = count + len(labels), steps + 1, total + loss.item() * len(labels)
            tick(len(labels))
        return {"samples": count, "loss": total / count, "steps": steps}

    return epoch


def _in_memory(source: Source, torch_threads: int) -> Epoch:
    return _plain_loop(list(Vectorised(source)), torch_threads)


def _dataloader(source: Source, torch_threads: int, workers: int = 0) -> Epoch:
    return _plain_loop(_fashion.vectorised_dataloader(source, workers), torch_threads)


# A model this small can be faster on fewer threads, so every contender gets the same choice.
_THREADS = [{"torch_threads": count} for count in sorted({1, min(CORES, 4), CORES})]
_WORKERS = [{**threads, "workers": count} for threads in _THREADS for count in (1, 2)]

WORKLOAD = Workload(
    "Training LeNet: Fashion-MNIST in batches of 64, with random crop, flip and normalisation",
    [
        Contender("Headrace", _headrace, _THREADS),
        Contender("Plain loop, batches in memory", _in_memory, _THREADS, 0.95),
        Contender("DataLoader, vectorised, with workers", _dataloader, _WORKERS, 1.15),
        Contender("DataLoader, vectorised, no workers", _dataloader, _THREADS),
    ],
    # Each draws its own order and crops, which moved the loss by 0.2 on 2,000 samples.
    tolerances={"loss": 0.35},
)
