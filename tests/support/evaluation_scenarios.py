"""Evaluations, objectives, metric objects and predictions. Each scenario holds on any number of ranks."""

import copy
import gc
import math
import signal
from fractions import Fraction
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import zarr
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from headrace.stages import Loader, open_data
from headrace.store import world
from headrace.store._internal import group_of
from headrace.trainer import Branches, Evaluation, Mean, Model, Trainer
from headrace.trainer._loops._predictions import _rows as _prediction_rows
from headrace.trainer._model._model import model_core
from support.training import Rows, hooks, points, read_log

#: In batches of 5, the shares are uneven and the last batch leaves a rank with no sample.
DATA = points(11)
X, Y = (torch.from_numpy(DATA.columns[name]) for name in ("samples", "labels"))


def network():
    torch.manual_seed(3)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))


def trainer_of(*callbacks, reader=DATA, **options):
    loaders = {mode: Loader(reader, 5, shuffle=False) for mode in ("train", "test")}
    return Trainer(loaders, callbacks=callbacks, **{"progress": False, "device": "cpu", **options})


def model_of(step, **options):
    net = network()
    return Model(net, step, optimizer=torch.optim.SGD(net.parameters(), lr=0.1), **options)


def check_training(model, loss_of, *, accumulate=1, frozen=()):
    """One epoch must give the weights of a plain loop over whole batches, and evaluating the plain loss."""
    plain = network()
    for name in frozen:
        plain.get_parameter(name).requires_grad_(False)
        model.module.get_parameter(name).requires_grad_(False)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for x, y in zip(X.split(5 * accumulate), Y.split(5 * accumulate), strict=True):
        optimizer.zero_grad()
        loss_of(plain, x, y).backward()
        optimizer.step()
    trainer = trainer_of(accumulate=accumulate)
    trainer.train(model, epochs=1)
    assert_close(model_core(model).layout.module_state(), plain.state_dict())
    result = trainer.evaluate(model)
    assert result["loss"] == pytest.approx(loss_of(plain, X, Y).item(), rel=1e-5)
    return result, plain


def errors(net, x, y):
    return F.cross_entropy(net(x), y, reduction="none")


def penalty(net, strength):
    return strength / 2 * sum(each.square().sum() for each in net.parameters() if each.requires_grad)


def an_evaluation_in_ones_own_loop():
    evaluation = Evaluation(3.0)
    for given in (True, False):
        for batch, whole in zip(Loader(DATA, 5, shuffle=False), X[:, 0].split(5), strict=True):
            values = batch["samples"][:, 0].clone().requires_grad_()
            output = checkpoint(evaluation, values, batch.global_size if given else None, use_reentrant=True)
            output.backward()
            assert_close(output, 3 * values.sum() / len(whole))
            assert_close(values.grad, torch.full_like(values, 3 / len(whole)))
            if world().rank == 0:
                assert evaluation.value() == pytest.approx(3 * whole.mean().item(), rel=1e-5)
                assert evaluation.value(scaled=False) == pytest.approx(whole.mean().item(), rel=1e-5)
    copy.deepcopy(evaluation)(torch.ones(2))  # neither read nor kept
    gc.collect()


def an_evaluation_waits_only_when_read():
    ranks, evaluation = world(), Evaluation()
    if ranks.rank == 0:
        evaluation(torch.ones(1), ranks.size)
    group_of(ranks).training.meet("waiting for rank 0's call to return", None)
    if ranks.rank > 0:
        evaluation(torch.ones(1), ranks.size)
    assert evaluation.value() == 1


def a_deterministic_evaluation_is_exact():
    ranks, evaluation = world(), Evaluation(deterministic=True)
    for values in ([1e300, 0.1, -1e300, 5e-324, -3.0], [1e30, 1.0, -1e30], [1.7e308, 1.7e308], [-2.5]):
        evaluation(torch.tensor(values, dtype=torch.float64)[ranks.rank :: ranks.size])
        assert evaluation.value() == float(sum(map(Fraction, values)) / len(values))
    for values in ([1.0, math.inf], [-math.inf, 1.0], [math.inf, -math.inf], [1.0, math.nan]):
        evaluation(torch.tensor(values)[ranks.rank :: ranks.size])
        assert repr(evaluation.value()) == repr(sum(values))


def an_evaluation_in_a_step():
    evaluation = Evaluation(0.5, deterministic=True)
    for accumulate in (1, 2):
        model = model_of(lambda net, batch: evaluation(errors(net, batch["samples"], batch["labels"])))
        check_training(model, lambda *given: 0.5 * errors(*given).mean(), accumulate=accumulate)


def three_kinds(net, batch):
    scores, labels = net(batch["samples"]), batch["labels"]
    chosen = labels != Y[-1]  # none in the last batch
    return {
        "each": F.cross_entropy(scores, labels, reduction="none"),
        "mean": scores.square().mean(),
        "some": Mean(scores[chosen].abs().sum(), chosen.sum()),
    }


def an_objective_of_three_kinds(**options):
    def loss_of(net, x, y):
        some = net(x)[y != Y[-1]].abs().sum() / (y != Y[-1]).sum().clamp(min=1)
        return errors(net, x, y).mean() + 0.3 * net(x).square().mean() + 2 * some + penalty(net, 0.2)

    model = model_of(three_kinds, objective={"each": 1, "mean": 0.3, "some": 2.0}, l2=0.2, **options)
    result, plain = check_training(model, loss_of, frozen=["0.bias"])
    assert result["mean"] == pytest.approx(plain(X).square().mean().item(), rel=1e-5)
    assert result["l2_penalty"] == pytest.approx(penalty(plain, 0.2).item(), rel=1e-5)


def an_accumulated_objective():
    def loss_of(net, x, y):
        return errors(net, x, y).mean() + 0.3 * net(x).square().mean() + penalty(net, 0.2)

    check_training(model_of(three_kinds, objective={"each": 1, "mean": 0.3}, l2=0.2), loss_of, accumulate=2)


class Collect:
    """A metric that shows what it was given, in order."""

    def reset(self):
        self.seen = []

    def update(self, values):
        self.seen += values.tolist()

    def compute(self):
        return self.seen

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def collecting(net, batch):
    return {"loss": errors(net, batch["samples"], batch["labels"]), "seen": batch["samples"][:, 0]}


def metric_objects_see_each_sample_once(**options):
    lengths, expected = [], X[:, 0].tolist()
    reader = hooks(on_batch_end=lambda c: world().rank == 0 and lengths.append(len(c.metrics["seen"])))
    for limit in ({"batches": 1}, {"epochs": 2}):
        model = model_of(collecting, metrics={"seen": Collect()}, **options)
        trainer = trainer_of(reader, run_dir=f"collected{len(options)}", accumulate=2)
        trainer.train(model, **limit)
    assert trainer.evaluate(model)["seen"] == expected
    if world().rank == 0:
        assert lengths == [5, 10, 11] * 3
        assert [line["seen"] for line in read_log(Path(f"collected{len(options)}"))] == [expected] * 3


def begin_a_travelling_epoch():
    trainer_of(run_dir="travelling").train(model_of(collecting, metrics={"seen": Collect()}), batches=1)


def outputs(net, batch):
    scores = net(batch["samples"])
    return {
        "scores": scores,
        "narrow": scores.bfloat16(),
        "labels": batch["labels"],
        "odd": batch["labels"] == 1,
    }


def predictor(*callbacks, reader=DATA, run_dir=None, **options):
    loaders = {"predict": Loader(reader, 5, **options)}
    return Trainer(loaders, callbacks=callbacks, run_dir=run_dir, progress=False, device="cpu")


def predictions_are_in_the_readers_order(**options):
    with patch.object(_prediction_rows, "_CHUNK_BYTES", 36):
        for _ in range(2):
            predictor().predict(model_of(collecting, **options), "out.zarr", step=outputs)
    group, scores = zarr.open_group("out.zarr", mode="r"), network()(X).detach()
    assert sorted(group) == ["labels", "narrow", "odd", "scores"]
    assert group["scores"].chunks == (3, 3)
    assert_close(torch.from_numpy(group["scores"][:]), scores)
    assert_close(
        torch.from_numpy(group["narrow"][:]), torch.from_numpy(group["scores"][:]).bfloat16().float()
    )
    read = Loader(open_data("out.zarr"), 11, shuffle=False, ranks=world().alone).peek()
    assert_close([read["labels"], read["odd"], read["scores"]], [Y, Y == 1, scores])


class Damaged(Rows):
    def read(self, indices):
        if 7 in indices:
            raise OSError("unreadable")
        return super().read(indices)


def skipped_samples_are_marked():
    predictor(reader=Damaged(**DATA.columns), skip_bad=1).predict(model_of(collecting), "skipped.zarr")
    group, expected = zarr.open_group("skipped.zarr", mode="r"), network()(X).detach()
    expected[7] = math.nan
    assert_close(torch.from_numpy(group["predictions"][:]), expected, equal_nan=True)
    assert np.flatnonzero(~group["predicted"][:]).tolist() == [7]


def a_signal_leaves_no_predictions():
    last = world().rank == world().size - 1
    sender = hooks(on_batch_end=lambda _: last and signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit, match="75"):
        predictor(sender).predict(model_of(collecting), "signalled/out.zarr")
    assert list(Path("signalled").iterdir()) == []


def all_of_it_on_sharded_weights():
    an_objective_of_three_kinds(distribution="sharded")
    metric_objects_see_each_sample_once(distribution="sharded")
    predictions_are_in_the_readers_order(distribution="sharded")


class Forked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.branches = Branches(torch.nn.Linear(1, 3), torch.nn.Linear(3, 3), subgrids=True)

    def forward(self, samples):
        return sum(self.branches(samples.split([1, 3], dim=1)))


def objectives_and_predictions_on_subgrids():
    results = []
    for ranks in (world(), world().alone):
        net, path = Forked(), f"forked-{ranks.size}" + (f"-{world().rank}" if ranks.size == 1 else "")
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        model = Model(net, three_kinds, optimizer=optimizer, objective={"each": 1, "some": 2}, l2=0.2)
        trainer = Trainer({"train": Loader(DATA, 5, ranks=ranks)}, progress=False, device="cpu")
        trainer.train(model, epochs=1)
        trainer.predict(model, path, mode="train")
        results.append([trainer.evaluate(model, "train"), zarr.open_group(path, mode="r")["predictions"][:]])
    assert_close(*results, rtol=1e-5, atol=1e-6)


ON_ANY_COUNT = [
    an_evaluation_in_ones_own_loop,
    an_evaluation_waits_only_when_read,
    a_deterministic_evaluation_is_exact,
    an_evaluation_in_a_step,
    an_objective_of_three_kinds,
    an_accumulated_objective,
    metric_objects_see_each_sample_once,
    predictions_are_in_the_readers_order,
    skipped_samples_are_marked,
    a_signal_leaves_no_predictions,
]
ON_SEVERAL = [*ON_ANY_COUNT, all_of_it_on_sharded_weights, objectives_and_predictions_on_subgrids]
