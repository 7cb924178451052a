"""A small model for the tests of weights, and scenarios that hold on any number of ranks."""

import pytest
import torch
from torch import nn

from headrace.stages import Loader
from headrace.store import world
from headrace.store._internal import group_of
from headrace.trainer import Branches, Checkpoint, Model, Slice, Trainer
from headrace.trainer import initializers as init
from headrace.trainer._model._model import model_core

from .training import at, classify, points, weights


def network(seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def small_model(seed=1, **options):
    module = network(seed)
    return Model(module, classify, optimizer=sgd(module.parameters()), **options)


def two_optimizers(**options):
    module = network()
    optimizers = {"body": sgd(module[0].parameters()), "head": torch.optim.Adam(module[2].parameters(), 0.05)}
    schedulers = {name: torch.optim.lr_scheduler.ExponentialLR(x, 0.8) for name, x in optimizers.items()}
    return Model(
        module, classify, optimizer=optimizers, scheduler=schedulers, **{"schedule_by": "step"} | options
    )


def train(model, *callbacks, run_dir=None, batches=4, ranks=None, **options):
    loader = Loader(points(64), 8, workers=0, ranks=ranks or world())
    trainer = Trainer({"train": loader}, run_dir=run_dir, callbacks=callbacks, progress=False, **options)
    trainer.train(model, batches=batches)
    return model


def assert_close(one, other):
    for name in one.weights:
        torch.testing.assert_close(one.weights[name].values, other.weights[name].values)


def frozen_values_and_momentum_stay_and_then_go_on(**options):
    for hook, accumulate in [("on_batch_end", 1), ("on_backward_end", 1), ("on_batch_end", 3)]:
        model, seen = small_model(l2=0.1, **options), {}
        weight = model.weights["0.weight"]

        def note(moment, model=model, weight=weight, seen=seen):
            momentum = model_core(model).layout.optimizer_state()["state"][0]["momentum_buffer"]
            seen[moment] = weight.values.tolist(), momentum.tolist(), model.weights["2.bias"].values.tolist()

        calls = []

        def act(context, weight=weight, calls=calls, note=note, accumulate=accumulate):
            calls.append(context.step)
            if len(calls) == accumulate + 1:  # with accumulation, inside the second window
                weight.freeze()
                note("frozen")
            if context.step == 4 and weight.frozen:
                note("later")
                weight.unfreeze()

        train(model, at(hook, act), batches=6, accumulate=accumulate)
        note("last")
        assert seen["later"][:2] == seen["frozen"][:2]
        assert seen["later"][2] != seen["frozen"][2]
        assert seen["last"][0] != seen["later"][0]
        assert all(
            each == seen["last"] for each in group_of(world()).meetings.meet("comparing", seen["last"])
        )


def a_callbacks_freezes_hold_after_a_restart(**options):
    def run(name, batches):
        model = small_model(**options)
        model.weights["2.bias"].freeze()

        def change(_):
            model.weights.matching("0").freeze()
            model.weights["2.bias"].unfreeze()

        callbacks = at("on_batch_end", change, step=3), Checkpoint(steps=5)
        return train(model, *callbacks, run_dir=f"{name}{len(options)}", batches=batches)

    run("halves", 5)
    resumed, whole = run("halves", 7), run("whole", 7)
    assert [name for name, weight in resumed.weights.items() if weight.frozen] == ["0.weight", "0.bias"]
    assert all(torch.equal(x.values, whole.weights[name].values) for name, x in resumed.weights.items())


def two_optimizers_resume_and_match_one_rank(**options):
    train(two_optimizers(**options), run_dir=f"two{len(options)}", batches=2)
    resumed = train(two_optimizers(**options), run_dir=f"two{len(options)}", batches=5)
    assert_close(resumed, train(two_optimizers(), batches=5, ranks=world().alone))
    assert resumed.optimizer["head"].param_groups[0]["lr"] == pytest.approx(0.05 * 0.8**5)


def initializers_do_not_depend_on_the_ranks(**options):
    chosen = {"*.weight": init.HeNormal(), "*.bias": init.Uniform()}
    together = train(small_model(world().rank, initializers=chosen, **options), seed=5)
    assert_close(together, train(small_model(7, initializers=chosen), seed=5, ranks=world().alone))


def weights_are_loaded_assigned_and_stolen_after_training(**options):
    saved = train(small_model(3), run_dir=f"saved{len(options)}")
    model = train(small_model(**options))
    assert model.weights.load(f"saved{len(options)}", "0").loaded == ("0.weight", "0.bias")
    model.weights["2.bias"].values = saved.weights["2.bias"].values
    wanted = saved.weights["2.weight"].values.clone()
    model.weights["2.weight"].steal(saved.weights["2.weight"])
    saved.weights["2.weight"].values = wanted
    model.weights.reconcile()
    assert_close(model, saved)
    assert model.weights["0.weight"].dimensions == (5, 4)
    assert model.weights["0.weight"].distribution == model.distribution


def replicas_that_differ_are_reconciled():
    rank, size = world().rank, world().size
    for model in (small_model(), train(small_model())):
        for weight in model.weights.values():
            weight.values = torch.full(weight.dimensions, 3.0 * rank)
        mean = 3 * (size - 1) / 2
        model.weights["0.bias"].reconcile()
        assert weights(model)["0.bias"] == [mean] * 5
        started = model.weights.matching("2").reconcile(blocking=False)
        assert weights(model)["2.bias"] == [3 * rank] * 3
        started.wait()
        assert weights(model)["2.bias"] == [mean] * 3
        assert weights(model)["0.weight"] == [[3 * rank] * 4] * 5
        model.weights["0.weight"].reconcile(blocking=False)
        assert model.weights["0.weight"].values.tolist() == [[mean] * 4] * 5
        model.weights["0.bias"].values = torch.full((5,), 3.0 * rank)
        model.weights["0.bias"].reconcile(blocking=False)
        model.export("reconciled.pt")
        assert torch.load("reconciled.pt")["0.bias"].tolist() == [mean] * 5


def odd_types_and_strides_are_reconciled():
    def tensors(shift):
        ramp = torch.arange(6.0).view(2, 3) + shift
        return {
            "large": (ramp * 32 + 60_000).half(),
            "wave": ramp * 1j,
            "turned": ramp.t(),
            "one": ramp[1, 1],
        }

    rank, size = world().rank, world().size
    model = Model(nn.ParameterDict(tensors(2 * rank)), classify)
    model.weights.reconcile()
    for name, mean in tensors(size - 1).items():
        assert torch.equal(model.weights[name].values, mean)


def reconciling_different_weights_is_refused():
    with pytest.raises(ValueError, match="disagree while reconciling"):
        small_model().weights[f"{2 * world().rank}.bias"].reconcile()


def weights_on_subgrids_act_as_on_one_rank():
    def run(subgrids, ranks, seed):
        torch.manual_seed(seed)
        branches = Branches(nn.Linear(1, 2), nn.Linear(3, 1), subgrids=subgrids)

        def step(module, batch):
            return torch.cat(module(Slice(0, [0, 1, 4])(batch["samples"])), 1).square().sum(1)

        model = Model(branches, step, optimizer=sgd(branches.parameters()), initializers={"*": init.Normal()})
        first, first_bias, second, second_bias = model.weights.values()
        train(model, at("on_batch_end", lambda _: second.freeze(), step=2), ranks=ranks)
        first.values = first.values * 2
        model.weights.reconcile()
        assert second.dimensions == (1, 3)
        torch.save({first_bias.name: torch.ones(2), second_bias.name: torch.ones(2)}, saved)
        assert list(model.weights.load(saved).mismatched) == [second_bias.name]
        return model

    saved = f"biases-{world().rank}.pt"
    assert_close(run(True, world(), 1), run(False, world().alone, 2))


def all_of_it_on_sharded_weights():
    for scenario in ON_ANY_LAYOUT:
        scenario(distribution="sharded")


ON_ANY_LAYOUT = [
    frozen_values_and_momentum_stay_and_then_go_on,
    a_callbacks_freezes_hold_after_a_restart,
    two_optimizers_resume_and_match_one_rank,
    initializers_do_not_depend_on_the_ranks,
    weights_are_loaded_assigned_and_stolen_after_training,
]
ON_ANY_COUNT = [*ON_ANY_LAYOUT, replicas_that_differ_are_reconciled, odd_types_and_strides_are_reconciled]
ON_SEVERAL = [
    *ON_ANY_COUNT,
    reconciling_different_weights_is_refused,
    weights_on_subgrids_act_as_on_one_rank,
    all_of_it_on_sharded_weights,
]
