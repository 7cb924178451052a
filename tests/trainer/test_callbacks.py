"""The built-in callbacks in one process."""

import math
import shutil

import pytest
import torch

from headrace.stages import Loader
from headrace.trainer import (
    Checkpoint,
    ClipGradients,
    EarlyStopping,
    KeepBest,
    Model,
    StopOnNonFinite,
    TensorBoard,
    Trainer,
)
from support.callbacks import (
    Killed,
    clipped_steps,
    killed,
    last_epoch,
    saved_steps,
    saved_weights,
    scalars,
    scripted,
)
from support.training import at, classify, hooks, make_model, make_trainer, points, read_log, weights

NAN, INF = math.nan, math.inf


def run_scripted(run_dir, scores, *callbacks, name="model"):
    model, script = scripted(scores, name=name)
    make_trainer(run_dir, script, *callbacks).train(model, epochs=len(scores))
    return model


@pytest.mark.parametrize(
    ("scores", "options", "epochs"),
    [
        ([5, 4, 4, 3, 6, 3, 1], {"direction": "min"}, 6),
        ([1, 2, 2, 1, 9], {"direction": "max"}, 4),
        ([5, 4.5, 3.75, 3.5, 3, 0], {"direction": "min", "min_change": 1}, 5),
        ([NAN, 5, NAN, -INF, 1], {"direction": "min"}, 4),
        ([NAN, NAN, 1], {"direction": "max"}, 2),
    ],
)
def test_early_stopping_waits_for_its_patience(tmp_path, scores, options, epochs):
    run_scripted(tmp_path, scores, EarlyStopping("score", patience=2, **options))
    assert last_epoch(tmp_path) == epochs


def test_early_stopping_counts_across_a_kill_and_stays_stopped(tmp_path, caplog):
    def launch(*others, patience=3):
        stopping = EarlyStopping("score", patience=patience, direction="min")
        return weights(run_scripted(tmp_path, [1, 2, 2, 2, 2, 2, 2], stopping, *others))

    with pytest.raises(Killed):
        launch(killed("on_epoch_end", epoch=3))
    stopped = launch()
    assert last_epoch(tmp_path) == 4
    assert launch() == stopped and last_epoch(tmp_path) == 4
    assert "stays stopped" in caplog.text
    launch(patience=4)
    assert last_epoch(tmp_path) == 5


def test_each_model_has_its_own_patience_and_best(tmp_path):
    (first, one), (second, other) = scripted([1, 2, 3, 4], name="a"), scripted([9, 8, 9, 1], name="../b")
    best = KeepBest("score", direction="min")
    trainer = make_trainer(tmp_path, one, other, EarlyStopping("score", patience=1, direction="min"), best)
    trainer.train(first, epochs=4)
    trainer.train(second, epochs=4)
    assert {line["model"]: line["epoch"] for line in read_log(tmp_path)} == {"a": 2, "../b": 3}
    assert best.path(first) == tmp_path / "best/a/score/step-000000000003.zarr"
    assert best.path(second) == tmp_path / "best/%2E%2E%2Fb/score/step-000000000012.zarr"


def test_the_scripts_own_evaluations_and_other_runs_do_not_count(tmp_path):
    stopping = EarlyStopping("score", patience=2, direction="min")
    for run_dir in (tmp_path / "one", tmp_path / "two"):
        model, script = scripted([1, 2, 3, 4])
        best = KeepBest("score", keep=9, direction="max")
        trainer = make_trainer(run_dir, script, stopping, best)
        for batches in (1, 4, 5):
            trainer.train(model, batches=batches)
            trainer.evaluate(model, "validation")
        trainer.train(model, epochs=4)
        assert last_epoch(run_dir) == 3
        assert saved_steps(best.path(model).parent) == [1, 3, 4, 5, 6, 9]
        shutil.rmtree(run_dir / "best")
        trainer.evaluate(model, "validation")
        assert not (run_dir / "best").exists()


@pytest.mark.parametrize("kind", [EarlyStopping, KeepBest])
def test_a_metric_that_cannot_be_followed_is_refused(tmp_path, kind):
    with pytest.raises(ValueError, match="lower or a higher 'accuracy_drop'"):
        kind("accuracy_drop")
    with pytest.raises(ValueError, match="direction='up' is unknown"):
        kind(direction="up")
    with pytest.raises(ValueError, match=r"follows 'auc'.*only \['loss', 'accuracy'\]"):
        make_trainer(tmp_path / "a", kind("auc", direction="max")).train(make_model(), epochs=1)
    trainer = Trainer({"train": Loader(points(8), 8)}, run_dir=tmp_path / "b", callbacks=[kind()])
    with pytest.raises(ValueError, match="no 'validation' loader"):
        trainer.train(make_model(), epochs=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EarlyStopping(patience=0), "patience must be at least 1, not 0"),
        (lambda: EarlyStopping(min_change=-1), "min_change=-1"),
        (lambda: KeepBest(keep=0), "keep must be at least 1, not 0"),
        (lambda: make_trainer(None, KeepBest()), "no run_dir"),
        (lambda: make_trainer("unused", KeepBest(), KeepBest(keep=2)), "Two KeepBest"),
        (lambda: make_trainer(None, TensorBoard()), "no run_dir"),
        (lambda: ClipGradients(), "exactly one"),
        (lambda: ClipGradients(norm=1, value=1), "exactly one"),
        (lambda: ClipGradients(norm=0), "norm=0"),
        (lambda: ClipGradients(value=NAN), "value=nan"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_the_best_outlive_pruning_and_load_after_a_rerun(tmp_path):
    scores, seen = [5, 2, NAN, 1, 2, 7], {}
    note = hooks(on_epoch_end=lambda context: seen.update({context.epoch: weights(context.model)}))
    for _ in range(2):
        best = KeepBest("score", keep=2, direction="min")
        model = run_scripted(tmp_path, scores, best, note, Checkpoint(keep=1))
        assert saved_steps(tmp_path / "checkpoints") == [18]
        assert saved_steps(tmp_path / "best/model/score") == [6, 12]
        model.weights.load(best.path(model))
        assert weights(model) == seen[4] != seen[6]


@pytest.mark.parametrize(
    ("second_launch", "kept"), [([5, 4, 3, 1], [9, 12]), ([5, 0, 9, 9], [6, 12]), ([5, 4, 0, 9], [9, 12])]
)
def test_the_best_may_be_ahead_of_the_checkpoint_that_resumes(tmp_path, second_launch, kept):
    best = KeepBest("score", keep=2, direction="min")
    with pytest.raises(Killed):
        run_scripted(tmp_path, [5, 4, 3, 1], best, Checkpoint(steps=4), killed("on_epoch_end", epoch=4))
    for later in sorted((tmp_path / "checkpoints").iterdir())[1:]:
        shutil.rmtree(later)
    model = run_scripted(tmp_path, second_launch, best)
    assert saved_steps(tmp_path / "best/model/score") == kept
    assert best.path(model).stem == f"step-{3 * (second_launch.index(min(second_launch)) + 1):012}"


def test_a_failed_save_keeps_the_worse_checkpoint(tmp_path):
    best, folder = KeepBest("score", direction="min"), tmp_path / "best/model/score"
    block = at("on_epoch_end", lambda _: (folder / ".saving").touch(), epoch=1)
    with pytest.raises(OSError, match=r"\.saving"):
        run_scripted(tmp_path, [2, 1], best, block)
    assert saved_weights(best.path(make_model()))
    with pytest.raises(FileNotFoundError, match="no validation of 'other'"):
        best.path(make_model(name="other"))


@pytest.mark.parametrize("limit", [{"norm": 0.1}, {"norm": 100}, {"value": 0.02}], ids=str)
def test_clipping_accumulated_batches_equals_torch_on_the_whole_batch(limit):
    for got, expected in [clipped_steps(limit, 3, accumulate=3), clipped_steps(limit, 9, accumulate=1)]:
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("limit", "largest"), [({"norm": 1}, 0.5), ({"value": 0.75}, 0.75)])
def test_clipping_takes_a_sparse_gradients_rows_whole(limit, largest):
    module = torch.nn.Embedding.from_pretrained(torch.zeros(3, 4), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    model = Model(module, lambda net, batch: net(batch["labels"] * 0).sum(1), optimizer=optimizer)
    make_trainer(None, StopOnNonFinite(), ClipGradients(**limit)).train(model, batches=1)
    assert module.weight[0].tolist() == pytest.approx([-largest] * 4, abs=1e-5)


def test_tensorboard_agrees_with_the_log_and_the_steps(tmp_path):
    losses = []

    def step(module, batch):
        values = classify(module, batch)
        losses.extend([values["loss"].detach()] * module.training)
        return values

    trainer = make_trainer(tmp_path, TensorBoard(steps=3), accumulate=2)
    trainer.train(model := make_model(step), epochs=3)
    trainer.evaluate(model)
    expected = {"step/loss": [(3, torch.cat(losses[3:5]).mean().item()), (6, losses[8].mean().item())]}
    expected["step/learning_rate"] = [(3, 0.1 * 0.9**2), (6, 0.1 * 0.9**5)]
    for line in read_log(tmp_path):
        for name in ("loss", "accuracy"):
            expected.setdefault(f"{line['mode']}/{name}", []).append((line["step"], line[name]))
    assert scalars(tmp_path) == {tag: list(map(pytest.approx, series)) for tag, series in expected.items()}


def test_tensorboard_has_each_point_once_after_kills_and_reruns(tmp_path):
    def launch(run_dir, *others):
        trainer = make_trainer(run_dir, TensorBoard(steps=1), Checkpoint(steps=4), *others)
        for name in ("a", "b"):
            trainer.train(model := make_model(name=name), epochs=3)
            trainer.evaluate(model)
        return [scalars(run_dir, name) for name in ("a", "b")]

    for step in (2, 7):
        with pytest.raises(Killed):
            launch(tmp_path / "broken", killed("on_batch_end", step=step))
        [file] = (tmp_path / "broken/tensorboard/a").iterdir()
        file.write_bytes(file.read_bytes()[:-5])
    unbroken = launch(tmp_path / "unbroken")
    assert [step for step, _ in unbroken[1]["step/loss"]] == list(range(1, 10))
    assert launch(tmp_path / "broken") == unbroken
    assert launch(tmp_path / "broken") == unbroken


def test_tensorboard_charts_each_number_of_a_small_matrix(tmp_path, caplog):
    from torchmetrics.classification import MulticlassConfusionMatrix

    def step(module, batch):
        pair = module(batch["samples"]).argmax(1), batch["labels"]
        return {"small": pair, "large": pair}

    metrics = {"small": MulticlassConfusionMatrix(3), "large": MulticlassConfusionMatrix(11)}
    result = make_trainer(tmp_path, TensorBoard()).evaluate(Model(make_model().module, step, metrics=metrics))
    cells = [(row, column) for row in range(3) for column in range(3)]
    assert scalars(tmp_path) == {f"test/small/{i}/{j}": [(0, result["small"][i][j])] for i, j in cells}
    assert "'large' has too many numbers" in caplog.text


def test_metric_objects_are_followed_and_charted_even_if_ragged(tmp_path):
    from torchmetrics.classification import BinaryAUROC, BinaryPrecisionRecallCurve

    def step(module, batch):
        pair = module(batch["samples"]).softmax(1)[:, 0], batch["labels"] == 0
        return classify(module, batch) | {"auc": pair, "curve": pair}

    given, best = make_model(), KeepBest("auc", direction="max")
    metrics = {"auc": BinaryAUROC(), "curve": BinaryPrecisionRecallCurve(thresholds=3)}
    model = Model(given.module, step, optimizer=given.optimizer, metrics=metrics)
    make_trainer(tmp_path, best, TensorBoard()).train(model, epochs=3)
    lines = [line for line in read_log(tmp_path) if line["mode"] == "validation"]
    assert saved_steps(best.path(model).parent) == [max(lines, key=lambda line: line["auc"])["step"]]
    assert scalars(tmp_path)["validation/curve/2/1"] == [(3, 0.5), (6, 0.5), (9, 0.5)]
