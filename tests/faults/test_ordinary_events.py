"""A NaN, a longer run and an edited script, with default settings."""

import json
import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from headrace.stages import Loader
from headrace.stages import transforms as T
from headrace.store import world
from headrace.trainer import EarlyStopping, KeepBest, Model, Tournament, Trainer
from support.callbacks import Killed, bad_gradient_on, killed, saved_steps, saved_weights
from support.scenarios import check_scenarios, contents, warnings_logged
from support.training import at, classify, hooks, make_model, make_trainer, points, read_log, weights


def one_nan_loss_ends_the_run_and_every_checkpoint_stays(folder):
    def step(module, batch):
        spoilt = torch.as_tensor(batch.indices == 13) & (batch.epoch == 3)
        return classify(module, batch)["loss"].where(~spoilt, math.nan)

    def script(step):
        make_trainer(folder, train=Loader(points(21), 8, shuffle=False)).train(make_model(step), epochs=8)

    with pytest.raises(FloatingPointError, match=r"epoch 3, batch.step 1, after 10 .* samples \[13\]\."):
        script(step)
    assert saved_steps(folder / "checkpoints") == [3, 6, 9]
    if world().rank == 0:
        assert json.loads((folder / "status.json").read_text())["state"] == "failed"
    script(classify)
    assert saved_steps(folder / "checkpoints") == [18, 21, 24]


def a_bad_gradient_or_weight_reaches_no_checkpoint(folder):
    with pytest.raises(FloatingPointError, match="its gradient is not"):
        make_trainer(folder / "a").train(make_model(bad_gradient_on(9)), epochs=1)
    ruin = at("on_epoch_end", lambda context: context.model.module[1].running_var.fill_(math.inf), epoch=2)
    with pytest.raises(FloatingPointError, match=r"'1\.running_var' of 'model' holds NaN or infinity"):
        make_trainer(folder / "b", ruin).train(make_model(), epochs=3)
    assert saved_steps(folder / "b/checkpoints") == [3]


def a_longer_schedule_applies_from_the_saved_step(folder):
    def script(folder, epochs):
        model, rates = make_model(schedule_by="epoch"), []
        model.scheduler = lr_scheduler.CosineAnnealingLR(model.optimizer, epochs)
        note = hooks(on_epoch_begin=lambda _: rates.append(model.optimizer.param_groups[0]["lr"]))
        with warnings_logged() as messages:
            make_trainer(folder, note).train(model, epochs=epochs)
        return rates, messages

    script(folder, 2)
    rates, [message] = script(folder, 5)
    assert rates == script(None, 5)[0][2:]
    assert "new schedule from step 6 on: the scheduler's T_max is 5 here but 2 in" in message
    assert script(folder, 5) == ([], [])


def other_layers_are_refused_and_other_settings_named(folder):
    def script(epochs, activation=nn.ReLU, dropout=0.1, std=1.0):
        net = nn.Sequential(nn.Linear(4, 4), activation(), nn.Dropout(dropout), nn.Linear(4, 3))
        model = Model(net, classify, optimizer=torch.optim.SGD(net.parameters(), lr=0.1))
        trainer = make_trainer(folder, train=Loader(points(21), 8, transforms=[T.Normalize(0.0, std)]))
        with warnings_logged() as messages:
            trainer.train(model, epochs=epochs) if epochs else trainer.evaluate(model)
        return messages

    assert script(1) == script(2) == []
    before = contents(folder)
    for epochs in (3, None):
        with pytest.raises(ValueError, match="layer '1' is 'Tanh' here but 'ReLU' in the checkpoint"):
            script(epochs, nn.Tanh)
    assert contents(folder) == before
    [message] = script(3, dropout=0.2, std=2.0)
    assert "p of layer '2' is 0.2 here but 0.1" in message
    assert "the train loader's transforms[0] Normalize.std is" in message
    assert script(4, dropout=0.2, std=2.0) == []


def validations_follow_the_steps_through_a_kill_and_at_the_end(folder):
    def script(folder, *others):
        now = {}

        def step(module, batch):
            """Validation is best at step 4."""
            values = classify(module, batch)
            return values if module.training else {"loss": abs(now["step"] - 4)}

        model, best = make_model(step), KeepBest()
        model.scheduler = lr_scheduler.ReduceLROnPlateau(model.optimizer, factor=0.5, patience=0)
        note = hooks(on_evaluate_begin=lambda context: now.update(step=context.step))
        trainer = make_trainer(folder, note, best, EarlyStopping(patience=3), *others, validate_every=2)
        try:
            trainer.train(model, epochs=9)
        except Killed:
            trainer._run.folder.wait()
        return weights(model), model.optimizer.param_groups[0]["lr"], best.path(model).name

    script(folder / "a", killed("on_batch_begin", step=8, mode="train"))
    assert (result := script(folder / "a")) == script(folder / "b")
    assert result[1:] == (0.1 / 8, "step-000000000004.zarr")
    assert (log := read_log(folder / "a")) == read_log(folder / "b")
    assert [line["step"] for line in log if line["mode"] == "validation"] == [2, 4, 6, 8, 10]

    model, best = make_model(), KeepBest()
    make_trainer(folder / "short", best).train(model, batches=2)
    assert [(line["mode"], line["step"]) for line in read_log(folder / "short")] == [("validation", 2)]
    assert saved_weights(best.path(model))["0.bias"] == weights(model)["0.bias"]


def a_trainer_that_has_diverged_saves_nothing_until_a_round_rescues_it(folder):
    ranks = world().split(2)

    def script(folder, ruined):
        def ruin(context):
            if ranks.group in ruined:
                context.model.module[0].weight.detach().fill_(math.nan)

        loaders = {mode: Loader(points(21), 8, ranks=ranks) for mode in ("train", "tournament")}
        callbacks = [at("on_batch_begin", ruin, step=3), Tournament(steps=8)]
        trainer = Trainer(loaders, run_dir=folder, callbacks=callbacks, progress=False)
        trainer.train(make_model(plain=True), epochs=3)

    with warnings_logged() as messages:
        script(folder / "one", [1])
    assert len(messages) == 1 and "Trainer 1 saves nothing until" in messages[0]
    assert saved_steps(folder / "one/trainer-1/checkpoints") == [3, 8, 9]
    with pytest.raises(FloatingPointError, match="All the trainers have diverged"):
        script(folder / "both", [0, 1])
    assert saved_steps(folder / f"both/trainer-{ranks.group}/checkpoints") == [3]


SCENARIOS = [
    one_nan_loss_ends_the_run_and_every_checkpoint_stays,
    a_bad_gradient_or_weight_reaches_no_checkpoint,
    a_longer_schedule_applies_from_the_saved_step,
    other_layers_are_refused_and_other_settings_named,
    validations_follow_the_steps_through_a_kill_and_at_the_end,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_on_one_rank(tmp_path, scenario):
    scenario(tmp_path)


@pytest.mark.long(engine="mpi")
def test_on_two_ranks(tmp_path, engine):
    rescue = a_trainer_that_has_diverged_saves_nothing_until_a_round_rescues_it
    check_scenarios(2, tmp_path, *SCENARIOS, rescue, engine=engine)
