"""The public names are kept for ever, so a new one must be a decision."""

import pytest
import torch

from headrace import trainer
from headrace.trainer import Callback, Model, Trainer

WEIGHTS = "freeze initializer optimizer reconcile unfreeze"
MAPPING = "get items keys matching values"


def public(thing, *, beyond=object):
    return {name for name in set(dir(thing)) - set(dir(beyond)) if not name.startswith("_")}


@pytest.fixture
def model():
    net = torch.nn.Linear(2, 1)
    optimizers = [torch.optim.SGD([each]) for each in net.parameters()]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 1) for each in optimizers]
    return Model(net, print, optimizer=optimizers, scheduler=schedulers, schedule_by="step")


def test_the_public_attributes(model):
    module, optimizer = torch.nn.Module(), model.optimizer["0"]
    found = [
        (public(Trainer({})), "evaluate name predict seeds train"),
        (public(model), "distribution export module name optimizer schedule_by scheduler step weights"),
        (public(model.optimizer, beyond=optimizer), ""),
        (public(model.scheduler, beyond=torch.optim.lr_scheduler.LRScheduler), ""),
        (public(model.weights), f"{WEIGHTS} {MAPPING} load"),
        (public(model.weights.matching("bias")), f"{WEIGHTS} {MAPPING}"),
        (
            public(model.weights["bias"]),
            f"{WEIGHTS} dimensions distribution dtype frozen height matrix name steal values width",
        ),
        (public(model.weights.reconcile()), "wait"),
        (
            public(trainer.Context(model, "test")),
            "batch epoch metrics mode model optimizer seconds step stop",
        ),
        (public(trainer.Mean(1, 2)), "total weight"),
        (public(trainer.Slice(0, [0, 1]), beyond=module), "axis points"),
        (public(trainer.Branches(module), beyond=module), "subgrids"),
        (public(trainer.Evaluation(), beyond=module), "deterministic scale value"),
        (public(trainer.Tournament(steps=1), beyond=Callback), "best scores"),
        (public(trainer.KeepBest(), beyond=Callback), "path"),
        (public(trainer.Checkpoint(), beyond=Callback), ""),
        (public(trainer.ClipGradients(norm=1), beyond=Callback), ""),
        (public(trainer.EarlyStopping(), beyond=Callback), ""),
        (public(trainer.StopOnNonFinite(), beyond=Callback), ""),
        (public(trainer.TensorBoard(), beyond=Callback), ""),
    ]
    assert [names for names, _ in found] == [set(expected.split()) for _, expected in found]
