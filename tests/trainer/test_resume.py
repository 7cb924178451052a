import random

import numpy as np
import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import Checkpoint, Model
from support.rank_reruns import Crash, crash
from support.training import Average, at, classify, hooks, make_model, make_trainer, points, read_log, weights


def shaken(module, batch):
    """Draws from every global generator."""
    values = classify(module, batch)
    return {**values, "loss": values["loss"] * (1 + random.random() + np.random.rand())}


def launch(run_dir, *callbacks, **limits):
    random.seed(0)
    np.random.seed(0)
    model = make_model(shaken, schedule_by="epoch")
    make_trainer(run_dir, *callbacks).train(model, **limits)
    return weights(model), read_log(run_dir) if (run_dir / "metrics.jsonl").exists() else []


def saved_steps(run_dir):
    names = sorted(path.stem for path in (run_dir / "checkpoints").glob("*.zarr"))
    return [int("".join(filter(str.isdigit, name))) for name in names]


def test_a_run_stopped_at_every_step_equals_an_unbroken_one(tmp_path):
    for total in range(1, 7):
        pieces = launch(tmp_path / "pieces", batches=total)
    regular = [line for line in pieces[1] if line["step"] % 3 == 0]
    assert (pieces[0], regular) == launch(tmp_path / "whole", epochs=2)
    assert [line["step"] for line in pieces[1] if line["mode"] == "validation"] == [1, 2, 3, 4, 5, 6]
    assert [(line["mode"], line["epoch"], line["step"], line["samples"]) for line in regular] == [
        *[("train", 1, 3, 21), ("validation", 1, 3, 11)],
        *[("train", 2, 6, 21), ("validation", 2, 6, 11)],
    ]


@pytest.mark.parametrize("schedule", [{"steps": 1}, {"epochs": 1}])
@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_evaluate_begin", 3), ("on_epoch_end", 3), ("on_backward_end", 4), ("on_train_end", 6)],
)
def test_a_crash_loses_and_doubles_nothing(tmp_path, hook, step, schedule):
    whole, resumed = Average(), Average()
    with pytest.raises(Crash):
        launch(tmp_path / "run", Checkpoint(**schedule), Average(), at(hook, crash, step=step), epochs=2)
    assert launch(tmp_path / "run", resumed, epochs=2) == launch(tmp_path / "whole", whole, epochs=2)
    assert resumed.state["batches"] == whole.state["batches"] == 12


def test_a_finished_run_does_nothing_and_keeps_its_test_line(tmp_path):
    def script(*callbacks, epochs):
        trainer, model = make_trainer(tmp_path, *callbacks), make_model()
        trainer.train(model, epochs=epochs)
        return trainer.evaluate(model), weights(model), read_log(tmp_path)

    first = script(epochs=1)
    assert script(hooks(on_train_begin=crash), epochs=1) == first
    modes = [line["mode"] for line in script(epochs=2)[2]]
    assert modes == ["train", "validation", "test"] * 2


def test_evaluate_restores_once_and_training_goes_on_from_there(tmp_path):
    trained, whole = make_model(), make_model()
    make_trainer(tmp_path).train(trained, epochs=1)
    make_trainer().train(whole, epochs=2)

    trainer, model = make_trainer(tmp_path), make_model()
    trainer.evaluate(Model(model.module, classify))
    assert weights(model) == weights(trained)
    trainer.train(model, epochs=2)
    assert weights(model) == weights(whole)

    model.module[0].weight.data.zero_()
    for each in (trainer, make_trainer(tmp_path)):
        each.evaluate(model)
        assert not model.module[0].weight.any()


def test_several_models_and_draws_between_calls_resume(tmp_path):
    def script(run_dir, *callbacks):
        trainer = make_trainer(run_dir, Checkpoint(steps=1), *callbacks)
        models = [make_model(name=name) for name in "ab"]
        for total in (2, 4):
            for model in models:
                torch.rand(1)
                trainer.train(model, batches=total)
        return [weights(model) for model in models], read_log(run_dir)

    with pytest.raises(Crash):
        script(tmp_path / "run", at("on_backward_end", crash, step=3))
    assert script(tmp_path / "run") == script(tmp_path / "whole")


@pytest.mark.parametrize(
    ("callbacks", "expected"),
    [
        ([], [3, 6, 7]),
        ([Checkpoint(steps=2)], [4, 6, 7]),
        ([Checkpoint(epochs=2, keep=9)], [6, 7]),
        ([Checkpoint(seconds=0, keep=4)], [4, 5, 6, 7]),
    ],
)
def test_when_checkpoints_are_saved(tmp_path, callbacks, expected):
    launch(tmp_path, *callbacks, batches=7)
    assert saved_steps(tmp_path) == expected


def test_a_different_run_is_refused_with_the_difference(tmp_path):
    launch(tmp_path, epochs=1)
    log, module = read_log(tmp_path), make_model().module
    adam = Model(module, classify, optimizer=torch.optim.Adam(module.parameters()))
    for trainer, model, message in [
        (make_trainer(tmp_path), make_model(width=9), r"'0.bias' is float32 of shape \(9,\) here .* \(8,\)"),
        (make_trainer(tmp_path), make_model(plain=True), "is only in the checkpoint"),
        (make_trainer(tmp_path), make_model(name="other"), "named 'other' here"),
        (make_trainer(tmp_path), adam, "optimizer is 'Adam' here but 'SGD'"),
        (make_trainer(tmp_path, seed=4), make_model(), "seed is 4 here but 0"),
        (make_trainer(tmp_path, Average()), make_model(), "callback Average has no state"),
        (make_trainer(tmp_path, train=Loader(points(21), 8, seed=1)), make_model(), "loader differs.*seed"),
    ]:
        before = weights(model)
        with pytest.raises(ValueError, match=message):
            trainer.train(model, epochs=2)
        assert weights(model) == before
    assert (read_log(tmp_path), saved_steps(tmp_path)) == (log, [3])


def test_two_modules_cannot_share_a_name_in_a_run_folder(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.train(make_model(), batches=1)
    with pytest.raises(ValueError, match="its own name"):
        trainer.train(make_model(), batches=1)


def test_a_trainer_that_has_been_overtaken_is_refused(tmp_path):
    first, model = make_trainer(tmp_path), make_model()
    first.train(model, batches=1)
    make_trainer(tmp_path).train(make_model(), batches=2)
    with pytest.raises(RuntimeError, match="Another trainer has saved"):
        first.train(model, batches=3)


def test_evaluating_on_the_training_data_after_a_resume_covers_all_of_it(tmp_path):
    for _ in range(2):
        trainer, model = make_trainer(tmp_path), make_model()
        trainer.train(model, batches=1)
        assert trainer.evaluate(model, "train")["samples"] == 21
