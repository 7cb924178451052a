import pytest
import torch
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from headrace.stages import Loader
from headrace.trainer import Model
from support.training import at, classify, make_trainer, points, weights
from support.weights import assert_close, network, sgd, small_model, train, two_optimizers


def test_two_optimizers_and_schedulers_train_as_a_plain_loop_does():
    plain = two_optimizers()
    optimizers, schedulers = plain.optimizer._named.values(), plain.scheduler._named.values()
    for batch in Loader(points(64), 8):
        plain.module.zero_grad()
        classify(plain.module, batch)["loss"].mean().backward()
        for each in (*optimizers, *schedulers):
            each.step()
    assert_close(train(two_optimizers(), batches=8), plain)


def test_a_list_with_a_plateau_scheduler_follows_the_validation_loss():
    module = network()
    one, other = sgd(module[0].parameters()), sgd(module[2].parameters())
    schedulers = [ReduceLROnPlateau(one, factor=0.5, patience=0, threshold=0.99), ExponentialLR(other, 0.1)]
    model = Model(module, classify, optimizer=[one, other], scheduler=schedulers, schedule_by="epoch")
    make_trainer().train(model, epochs=2)
    assert [group["lr"] for group in model.optimizer.param_groups] == pytest.approx([0.05, 0.001])


def test_an_algorithm_updates_only_the_optimizer_that_it_names():
    model = two_optimizers()
    model.scheduler, before = None, weights(model)
    after = weights(train(model, algorithm=lambda _, update: update(optimizer="head")))
    assert [name for name in after if after[name] != before[name]] == ["2.weight", "2.bias"]
    with pytest.raises(ValueError, match=r"no optimizer named 'tail', only \['body', 'head'\]"):
        train(model, algorithm=lambda _, update: update(optimizer="tail"))


def test_optimizers_and_schedulers_that_do_not_fit_are_refused():
    module = network()
    body, head, both = (sgd(x.parameters()) for x in (module[0], module[2], module))
    pair = {"body": body, "head": head}
    for message, options in {
        "'2.weight' is in the optimizers 'head' and 'both'": {"optimizer": {"head": head, "both": both}},
        "holds no optimizer": {"optimizer": {}},
        "not the model's": {"optimizer": pair, "scheduler": [ExponentialLR(both, 0.5)]},
        "wrong rate": {"optimizer": pair, "scheduler": {"body": ExponentialLR(head, 0.5)}},
    }.items():
        with pytest.raises(ValueError, match=message):
            Model(module, classify, **options)
    with pytest.raises(TypeError, match="Pass an instance"):
        Model(module, classify, optimizer={"all": SGD})


def test_a_resumed_run_refuses_other_optimizers(tmp_path):
    train(two_optimizers(), run_dir=tmp_path, batches=1)
    module = network()
    model = Model(
        module, classify, optimizer={"body": sgd(module[0].parameters()), "head": sgd(module[2].parameters())}
    )
    with pytest.raises(ValueError, match="head: SGD' here but 'body: SGD, head: Adam'"):
        train(model, run_dir=tmp_path)


def test_a_group_gets_an_optimizer_of_its_own_and_resumes(tmp_path):
    def make():
        model = small_model()
        model.weights.matching("2").optimizer = lambda parameters: Adam(parameters, 0.05)
        return model

    expected = two_optimizers()
    expected.scheduler = None
    train(make(), run_dir=tmp_path, batches=2)
    model = train(make(), run_dir=tmp_path)
    assert weights(model) == weights(train(expected))
    assert model.weights["2.bias"].optimizer is model.weights.matching("2").optimizer is model.optimizer["2"]
    assert model.weights.optimizer is None


def test_a_weight_moves_between_optimizers_or_has_none():
    model = train(two_optimizers())
    model.weights["0.bias"].optimizer = model.optimizer["head"]
    model.weights["2.bias"].optimizer = None
    before = weights(model)
    after = weights(train(model))
    assert [name for name in after if after[name] == before[name]] == ["2.bias"]
    assert set(model.optimizer.state[model.module[0].bias]) == {"step", "exp_avg", "exp_avg_sq"}


def test_a_model_without_an_optimizer_can_be_given_one():
    model = Model(network(), classify)
    model.weights.optimizer = sgd
    assert isinstance(model.optimizer, SGD)
    assert weights(train(model)) == weights(train(small_model()))


def test_an_assignment_that_would_mistrain_is_refused():
    model = small_model()
    first = model.optimizer
    with pytest.raises(ValueError, match="updated twice"):
        model.weights["0.bias"].optimizer = torch.optim.Adam(model.module.parameters())
    with pytest.raises(RuntimeError, match="while a trainer runs"):
        train(model, at("on_batch_end", lambda _: setattr(model.weights, "optimizer", sgd)))
    assert model.weights.optimizer is model.optimizer is first
