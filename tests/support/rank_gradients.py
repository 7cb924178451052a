"""Scenarios that every rank of a job runs: gradients and weights, compared with those of one process."""

import os
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.store._internal import group_of
from headrace.trainer import Mean, Model, Trainer
from headrace.trainer._layouts import _buckets
from headrace.trainer._team import _carriers
from support.adversaries import adversaries, alternate
from support.scenarios import on_leader
from support.training import at, classify, hooks, make_model, points

rank = world().rank


def fit(ranks, model, *callbacks, samples=22, batch_size=7, store=None, epochs=2, **options):
    """By default, an epoch's last batch has one sample. Returns the parameters and each epoch's metrics."""
    metrics = []
    callbacks = [*callbacks, hooks(on_epoch_end=lambda context: metrics.append(context.metrics))]
    loader = Loader(points(samples), batch_size, store=store and DataStore(store), ranks=ranks)
    Trainer({"train": loader}, callbacks=callbacks, progress=False, **options).train(model, epochs=epochs)
    return [parameter.detach() for parameter in model.module.parameters()], metrics


def same_as_alone(new_model, *callbacks, tolerance=1e-4, **options):
    together, metrics = fit(world(), new_model(), *callbacks, **options)
    alone, expected = on_leader(lambda: fit(world().alone, new_model(), *callbacks, **options))
    replicas = group_of(world()).meetings.meet("comparing", [each.tolist() for each in together])
    assert all(replica == replicas[0] for replica in replicas)
    torch.testing.assert_close(together, alone, rtol=0, atol=tolerance)
    assert metrics == [pytest.approx(each, abs=tolerance, nan_ok=True) for each in expected]


def plain(step=classify):
    return lambda: make_model(step, plain=True)


def every_store_mode():
    for store in (None, "lazy", "preload", "node"):
        same_as_alone(plain(), store=store)


def alternating_optimizers():
    same_as_alone(adversaries, algorithm=alternate)
    same_as_alone(adversaries, algorithm=alternate, accumulate=2)


def mixed_precision():
    same_as_alone(plain(), precision="float16", tolerance=1e-2)


def fewer_samples_than_ranks():
    same_as_alone(plain(), samples=1, store="lazy")
    same_as_alone(plain(), samples=5, batch_size=1, accumulate=2)


def batch_mean(module, batch):
    values = {"loss": F.cross_entropy(module(batch["samples"]), batch["labels"]), "one": 1.0}
    if 0 in batch.indices:
        values["rare"] = Mean(5.0, 1)
    return dict(reversed(values.items())) if rank % 2 else values


def weighted(module, batch):
    weights = batch["labels"] * 1000.0  # zero for a third of the samples
    return Mean((classify(module, batch)["loss"] * weights).sum(), weights.sum())


def constant_without_weight(module, batch):
    return weighted(module, batch) if batch["labels"].any() else Mean(0.0, 0)


def every_kind_of_loss():
    for step in (classify, batch_mean, weighted, constant_without_weight):
        for accumulate in (1, 3):
            same_as_alone(plain(step), accumulate=accumulate)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(2))
        self.twice, self.tied, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)
        self.tied.weight = self.twice.weight
        self.transposed = nn.Parameter(torch.randn(4, 4).t() / 2)
        self.complex = nn.Parameter(torch.randn(4, dtype=torch.complex64))
        self.double_bias = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        self.table = nn.Embedding(3, 4, sparse=True)
        self.rare = nn.Parameter(torch.zeros(3))
        self.last = nn.Linear(3, 3)

    def forward(self, batch):
        hidden = batch["samples"] @ self.transposed + self.table(batch["labels"])
        hidden = self.tied(self.twice((hidden * self.complex.conj()).imag).tanh())
        scores = self.head(hidden) + self.double_bias.float()
        for _ in range(2):
            scores = checkpoint(self.last, scores, use_reentrant=True)
        if 0 in batch.indices:
            scores = scores + self.rare * torch.from_numpy(batch.indices == 0)[:, None]
        return F.cross_entropy(scores, batch["labels"], reduction="none")


def awkward():
    torch.manual_seed(1)
    module = Awkward()
    return Model(module, Awkward.__call__, optimizer=torch.optim.SGD(module.parameters(), lr=0.1))


def awkward_gradients():
    kinds = set()

    def look(context):
        module = context.model.module
        kinds.add((module.unused.grad is None, module.table.weight.grad.is_sparse))

    for nbytes in (1, 64, 2**24):
        with patch.object(_buckets, "_BUCKET_BYTES", nbytes):
            same_as_alone(awkward, hooks(on_backward_end=look), accumulate=1 + (nbytes == 64))
    assert kinds == {(True, True)}


def half_precision():
    def model():
        halved = make_model(
            lambda net, batch: net(batch["samples"].bfloat16()).float().square().mean(1), plain=True
        )
        halved.module.bfloat16()
        return halved

    same_as_alone(model, tolerance=0.03, epochs=1)


def freezing_mid_run():
    def frozen():
        model = plain()()
        model.module[0].requires_grad_(False)
        return model

    def switch(context):
        context.model.module[0].requires_grad_(context.batch.step % 2 == 0)

    with patch.object(_buckets, "_BUCKET_BYTES", 1):
        same_as_alone(frozen, hooks(on_batch_begin=switch), accumulate=2)


def buckets_start_during_backward():
    events, start = [], _buckets.Bucket.start
    model = plain()()
    model.module[0].weight.register_hook(lambda gradient: events.append("first layer"))

    def noting(*arguments):
        events.append("bucket")
        return start(*arguments)

    with patch.object(_buckets.Bucket, "start", noting):
        fit(world(), model, samples=7, epochs=1)
        small, events[:] = list(events), []
        with patch.object(_buckets, "_BUCKET_BYTES", 1):
            fit(world(), model, samples=7, epochs=1)
    assert small == ["first layer", "bucket"]
    assert events[:2] == ["bucket", "bucket"] and events.count("bucket") == 4
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.module.parameters())


def through_torch_distributed():
    with (
        patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1"),
        patch.object(_carriers, "_BACKENDS", {"cpu": "gloo"}),
        patch.object(_buckets, "_BUCKET_BYTES", 64),
    ):
        same_as_alone(awkward)
        group = dist.group.WORLD
        same_as_alone(plain(weighted), accumulate=2)
    assert group is not None and dist.group.WORLD is group


def replicas_start_equal():
    def model(differing):
        made = plain()()
        for _ in range(1 + differing):  # other weights and other momentum
            made.module(torch.ones(1, 4)).sum().backward()
            made.optimizer.step()
        return made

    together, _ = fit(world(), model(rank))
    loaders = [{"test": Loader(points(9), 4, ranks=ranks)} for ranks in (world(), world().alone)]
    result = Trainer(loaders[0], progress=False).evaluate(model(rank))
    torch.testing.assert_close(together, fit(world().alone, model(0))[0], rtol=0, atol=1e-4)
    assert result == pytest.approx(Trainer(loaders[1], progress=False).evaluate(model(0)))


def ranks_have_their_own_seeds():
    drawn = []
    fit(world(), plain()(), at("on_train_begin", lambda _: drawn.append(torch.rand(1).item())), seed=5)
    everyones = group_of(world()).meetings.meet("comparing", drawn[0])
    assert everyones[0] == torch.rand(1, generator=torch.Generator().manual_seed(5)).item()
    assert len(np.unique(everyones)) == world().size


ON_ANY_COUNT = [every_store_mode, fewer_samples_than_ranks]
ON_THREE = [
    every_kind_of_loss,
    alternating_optimizers,
    mixed_precision,
    awkward_gradients,
    half_precision,
    freezing_mid_run,
    buckets_start_during_backward,
    through_torch_distributed,
    replicas_start_equal,
    ranks_have_their_own_seeds,
]
