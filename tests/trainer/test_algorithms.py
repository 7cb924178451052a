"""Training algorithms of the user's own, and several models in one trainer."""

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Model, Trainer
from support.adversaries import adversaries, alternate, critic_step, generator_step
from support.training import hooks, make_model, make_trainer, points, read_log, weights


def test_alternating_updates_equal_a_plain_loop():
    model, plain = adversaries(), adversaries()
    make_trainer(algorithm=alternate).train(model, epochs=2)
    loader, net = Loader(points(21), 8), plain.module
    for number, batch in enumerate([*loader, *loader]):
        turns = {"critic": lambda *given: critic_step(*given)["loss"], "generator": generator_step}
        for name, step in list(turns.items())[: 2 - number % 2]:
            net.zero_grad()
            step(net, batch).mean().backward()
            plain.optimizer[name].step()
    assert weights(model) == weights(plain)
    assert all(parameter.requires_grad for parameter in model.module.parameters())


def test_each_optimizers_loss_is_logged_under_its_name(tmp_path):
    make_trainer(tmp_path, algorithm=alternate).train(adversaries(), epochs=1)
    trained, validated = read_log(tmp_path)
    assert {"critic_loss", "generator_loss", "recognised"} < trained.keys()
    assert (trained["samples"], trained["step"], "loss" in trained) == (21, 3, False)
    assert "loss" in validated


def test_on_backward_end_is_told_which_optimizer_steps():
    model, seen = adversaries(), []
    watch = hooks(on_backward_end=lambda context: seen.append(context.optimizer))
    make_trainer(None, watch, algorithm=alternate).train(model, batches=2)
    assert seen == [model.optimizer[name] for name in ("critic", "generator", "critic")]


def test_accumulated_updates_have_the_whole_batchs_gradient():
    def critic_last(context, update):
        # The generator's pass reaches the critic's weights while the critic's gradient is being summed.
        update(generator_step, "generator")
        update(critic_step, "critic")

    def gradients(batch_size, accumulate):
        model, seen = adversaries(), []
        model.optimizer["generator"].param_groups[0]["lr"] = 0.0
        watch = hooks(
            on_backward_end=lambda c: seen.append(
                [x.grad.clone() for x in c.optimizer.param_groups[0]["params"]]
            )
        )
        loader = Loader(points(21), batch_size)
        make_trainer(None, watch, train=loader, algorithm=critic_last, accumulate=accumulate).train(
            model, batches=1
        )
        return seen

    torch.testing.assert_close(gradients(8, 3), gradients(21, 1))


def test_an_update_made_only_early_in_a_step_is_not_lost():
    def first_batch_only(context, update):
        if context.batch.step == 0:
            update()

    model, once = make_model(plain=True), make_model(plain=True)
    make_trainer(algorithm=first_batch_only, accumulate=3).train(model, batches=1)
    make_trainer().train(once, batches=1)
    assert weights(model) == weights(once)


def test_a_tensor_outside_the_module_gets_only_its_own_optimizers_gradient():
    model, gain, seen = make_model(lambda net, batch: gain * net(batch["samples"]).mean()), torch.ones(()), []
    optimizers = {"net": model.optimizer, "gain": torch.optim.SGD([gain.requires_grad_()])}

    def algorithm(context, update):
        update(lambda *_: 3 * gain, "gain")
        update(None, "net")

    watch = hooks(on_backward_end=lambda _: seen.append(gain.grad.item()))
    trainer = make_trainer(None, watch, algorithm=algorithm, accumulate=2)
    trainer.train(Model(model.module, model.step, optimizer=optimizers), batches=1)
    assert seen == [3, 3]


def test_the_scheduler_of_an_optimizer_that_starts_late_advances_quietly():
    given = adversaries()
    decay = torch.optim.lr_scheduler.ExponentialLR(given.optimizer["generator"], 0.5)
    model = Model(given.module, given.step, optimizer=given.optimizer, scheduler=decay, schedule_by="step")
    make_trainer(algorithm=lambda _, update: update(critic_step, "critic")).train(model, batches=2)
    assert decay.get_last_lr() == [0.05 / 4]


@pytest.mark.parametrize("stop", [1, 3])
def test_an_algorithm_resumes_exactly(tmp_path, stop):
    unbroken, resumed = adversaries(), adversaries()
    make_trainer(algorithm=alternate).train(unbroken, epochs=2)
    make_trainer(tmp_path, algorithm=alternate).train(adversaries(), batches=stop)
    make_trainer(tmp_path, algorithm=alternate).train(resumed, epochs=2)
    assert weights(resumed) == weights(unbroken)


def test_mistakes_in_an_algorithm_are_named():
    def mixed(context, update):
        update(critic_step, "critic")
        update()

    with pytest.raises(ValueError, match="Name the optimizer in every call"):
        make_trainer(algorithm=mixed).train(adversaries(), batches=1)
    with pytest.raises(ValueError, match="critc"):
        make_trainer(algorithm=lambda _, update: update(critic_step, "critc")).train(adversaries(), batches=1)
    with pytest.raises(TypeError, match="step function first"):
        make_trainer(algorithm=lambda _, update: update("critic")).train(adversaries(), batches=1)
    with pytest.raises(ValueError, match="never called update"):
        make_trainer(algorithm=lambda _, update: None).train(adversaries(), epochs=1)
    with pytest.raises(TypeError, match="algorithm is 'sgd'"):
        Trainer({}, algorithm="sgd")


def test_models_that_take_turns_train_as_if_each_were_alone(tmp_path):
    def pair():
        return [make_model(plain=True, name="wide", width=9), make_model(plain=True, name="narrow")]

    contexts = set()
    for epochs in (1, 2):  # two launches
        models = pair()
        trainer = make_trainer(tmp_path, hooks(on_batch_end=lambda c: contexts.add((c.model.name, c.mode))))
        for model in models:
            trainer.train(model, epochs=epochs)
    for model, alone in zip(models, pair(), strict=True):
        make_trainer().train(alone, epochs=2)
        assert weights(model) == weights(alone)
    assert contexts == {(name, mode) for name in ("wide", "narrow") for mode in ("train", "validation")}


def test_a_trainer_names_its_seeds_and_describes_itself():
    trainer = make_trainer(train=Loader(points(21), 8, seed=5), seed=3, algorithm=alternate, name="duel")
    trainer.train(adversaries(), batches=4)
    assert trainer.seeds == {"root": 3, "model": 3, "data": 5}
    for fact in (
        "'duel'",
        "algorithm: alternate",
        "train loader: 3 batches of 8",
        "ModuleDict, at epoch 1, step 4",
    ):
        assert fact in str(trainer)
