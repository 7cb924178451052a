"""When training validates."""

import os
import signal

import pytest
from torch.optim.lr_scheduler import ReduceLROnPlateau

from headrace.stages import Loader
from headrace.trainer import Checkpoint, EarlyStopping, KeepBest, Trainer
from support.callbacks import saved_steps
from support.training import at, classify, make_model, make_trainer, points, read_log, weights


def lines(run_dir):
    return " ".join(f"{line['mode'][0]}{line['epoch']}:{line['step']}" for line in read_log(run_dir))


@pytest.mark.parametrize(
    ("options", "limit", "expected"),
    [
        ({}, {"batches": 2}, "v0:2"),
        ({}, {"batches": 4}, "t1:3 v1:3 v1:4"),
        ({}, {"batches": 3}, "t1:3 v1:3"),
        ({"validate_every": 2}, {"epochs": 2}, "v0:2 t1:3 v1:4 t2:6 v2:6"),
        ({"validate_every": 4}, {"epochs": 2}, "t1:3 v1:4 t2:6 v2:6"),
        ({"validate_every": 2}, {"batches": 4}, "v0:2 t1:3 v1:4"),
        ({"validate_every": 1, "accumulate": 2}, {"epochs": 1}, "v0:1 t1:2 v1:2"),
    ],
)
def test_each_is_logged_once_and_changes_no_weight(tmp_path, options, limit, expected):
    for _ in range(2):
        make_trainer(tmp_path, **options).train(model := make_model(), **limit)
        assert lines(tmp_path) == expected
    unvalidated = Trainer({"train": Loader(points(21), 8)}, accumulate=options.get("accumulate", 1))
    unvalidated.train(plain := make_model(), **limit)
    assert weights(model) == weights(plain)


def test_where_calls_end_changes_neither_the_stop_nor_the_rate():
    def script(totals):
        model = make_model(lambda net, batch: classify(net, batch) if net.training else {"loss": 1.0})
        model.scheduler = ReduceLROnPlateau(model.optimizer, factor=0.5, patience=0)
        trainer = make_trainer(None, EarlyStopping(patience=2), validate_every=4)
        for total in totals:
            trainer.train(model, batches=total)
        return weights(model), model.optimizer.param_groups[0]["lr"], str(trainer).splitlines()[-1]

    assert (result := script(range(1, 20))) == script([20])
    assert result[1] == 0.025 and result[2].endswith("step 12")


@pytest.mark.parametrize(("every", "total", "expected"), [(2, 4, "v0:2 t1:3 v1:4"), (None, 2, "v0:2")])
def test_one_that_a_signal_cut_short_is_made_by_the_next_launch(tmp_path, every, total, expected):
    stop = at("on_batch_begin", lambda _: os.kill(os.getpid(), signal.SIGINT), mode="validation")
    with pytest.raises(SystemExit):
        make_trainer(tmp_path, stop, validate_every=every).train(make_model(), batches=total)
    assert saved_steps(tmp_path / "checkpoints") == [2]
    make_trainer(tmp_path, validate_every=every).train(make_model(), batches=total)
    assert lines(tmp_path) == expected


def test_a_checkpoint_follows_its_steps_validation(tmp_path):
    def script(*callbacks):
        make_trainer(tmp_path, Checkpoint(steps=2), *callbacks, validate_every=2).train(
            make_model(), epochs=1
        )

    with pytest.raises(ZeroDivisionError):
        script(at("on_batch_begin", lambda _: 1 / 0, mode="train", step=2))
    script(at("on_evaluate_begin", lambda _: 1 / 0, step=2))
    assert lines(tmp_path) == "v0:2 t1:3 v1:3"


def test_the_best_and_the_log_of_a_run_that_has_no_checkpoint_left_are_set_aside(tmp_path):
    best = KeepBest()
    make_trainer(tmp_path, best).train(make_model(), epochs=3)
    earlier = best.path(make_model()).name
    log = read_log(tmp_path)
    (tmp_path / "checkpoints").rename(tmp_path / "gone")
    make_trainer(tmp_path, best).train(make_model(width=2), batches=1)
    assert best.path(make_model()).name == "step-000000000001.zarr"
    assert (tmp_path / "best/model/loss+earlier-1" / earlier).is_dir()
    assert (lines(tmp_path), read_log(tmp_path, "metrics.earlier.jsonl")) == ("v0:1", log)


def test_validating_within_an_epoch_needs_a_loader_of_its_own():
    loader = Loader(points(8), 8)
    for loaders in ({"train": loader}, {"train": loader, "validation": loader}):
        with pytest.raises(ValueError, match=r"validate_every=2 .* a Loader of its own"):
            Trainer(loaders, validate_every=2)
    with pytest.raises(ValueError, match="validate_every must be at least 1"):
        make_trainer(validate_every=0)
