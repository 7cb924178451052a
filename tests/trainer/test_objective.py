"""`Evaluation`, objectives and metric objects in one process."""

import math

import pytest
import torch
from torch.testing import assert_close
from torchmetrics import MetricCollection, PearsonCorrCoef
from torchmetrics.classification import (
    BinaryAUROC,
    MulticlassConfusionMatrix,
    MulticlassPrecision,
    MulticlassRecall,
)

from headrace.trainer import Evaluation, Mean, Model
from support.evaluation_scenarios import (
    Collect,
    X,
    Y,
    check_training,
    collecting,
    errors,
    model_of,
    network,
    penalty,
    three_kinds,
    trainer_of,
)
from support.training import at, read_log


def test_an_evaluation_passes_a_gradient_check():
    assert torch.autograd.gradcheck(Evaluation(-2.5), torch.randn(5, 1, dtype=torch.float64).requires_grad_())


def test_an_evaluation_sums_narrow_types_in_a_wide_one():
    assert Evaluation()(torch.full((4,), 60_000, dtype=torch.float16)) == 60_000
    assert Evaluation()(torch.tensor([True, False])) == 0.5


def test_an_evaluation_refuses_what_it_would_get_wrong():
    evaluation = Evaluation()
    with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        evaluation(torch.ones(2, 3))
    evaluation(torch.ones(2), 3)
    with pytest.raises(ValueError, match="global_size=3, but the ranks had 2"):
        evaluation.value()
    with pytest.raises(ValueError, match="15 values for a batch of 5"):
        trainer_of().evaluate(model_of(lambda net, batch: evaluation(net(batch["samples"]).flatten())))
    trainer_of().evaluate(model_of(lambda _, batch: evaluation(batch["labels"])))
    with pytest.raises(RuntimeError, match=r"context\.metrics"):
        evaluation.value()


def test_terms_of_equal_weight_accumulate_and_a_zero_scale_is_off():
    def step(net, batch):
        each, weight = errors(net, batch["samples"], batch["labels"]), batch["labels"] + 1
        terms = {"a": each * weight, "b": each.square() * weight, "off": each * math.inf}
        return {name: Mean(values.sum(), weight.sum()) for name, values in terms.items()}

    def loss_of(net, x, y):
        return ((errors(net, x, y) + 0.5 * errors(net, x, y).square()) * (y + 1)).sum() / (y + 1).sum()

    check_training(model_of(step, objective={"a": 1, "b": 0.5, "off": 0}), loss_of, accumulate=2)


def test_l2_counts_once_with_several_optimizers_and_reaches_unused_weights():
    def algorithm(_, update):
        for name in ("first", "last"):
            update(lambda net, batch: 0 * net(batch["samples"]).mean(), name)

    net, start = network(), network()
    net.unused = torch.nn.Parameter(torch.ones(2))
    parts = {"first": [net.unused, *net[0].parameters()], "last": net[2].parameters()}
    optimizers = {name: torch.optim.SGD(part, lr=0.5) for name, part in parts.items()}
    seen = []
    trainer = trainer_of(
        at("on_batch_end", lambda context: seen.append(context.metrics)), algorithm=algorithm
    )
    trainer.train(Model(net, collecting, optimizer=optimizers, l2=0.2), batches=1)
    expected = {name: 0.9 * x for name, x in (start.state_dict() | {"unused": torch.ones(2)}).items()}
    assert_close(dict(net.state_dict()), expected)
    assert seen[0]["l2_penalty"] == pytest.approx(penalty(start, 0.2).item() + 0.2)


@pytest.mark.parametrize(
    ("step", "objective", "accumulate", "message"),
    [
        (three_kinds, {"each": 1, "some": 1}, 2, "cannot be exact for both"),
        (three_kinds, {"each": 1, "typo": 1}, 1, r"but not \['typo'\]"),
        (collecting, {"typo": 1}, 1, r"but not \['typo'\]"),
        (collecting, {"seen": 1}, 1, "would go unused"),
    ],
)
def test_an_objective_that_does_not_fit_the_step_is_refused(step, objective, accumulate, message):
    with pytest.raises(ValueError, match=message):
        trainer_of(accumulate=accumulate).train(model_of(step, objective=objective), epochs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": {}}, "nothing to minimise"),
        ({"objective": ["mse"]}, "dict of scales"),
        ({"objective": {"loss": 1}}, "reports itself"),
        ({"objective": {"a": math.nan}}, "finite"),
        ({"objective": {"a": "1"}}, "plain number"),
        ({"l2": -1}, "0 or more"),
        ({"metrics": {"auc": BinaryAUROC}}, "cannot accumulate"),
        ({"metrics": {"auc": len}}, "cannot accumulate"),
        ({"metrics": {"loss": Collect()}}, "part of the loss"),
        ({"metrics": {"samples": Collect()}}, "would hide"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model_of(collecting, **options)


def metric_objects():
    return {
        "auc": BinaryAUROC(),
        "confusion": MulticlassConfusionMatrix(3),
        "pearson": PearsonCorrCoef(),
        "macro": MetricCollection({"precision": MulticlassPrecision(3), "recall": MulticlassRecall(3)}),
    }


def scoring(net, batch):
    x, y = batch["samples"], batch["labels"]
    classes = (x[:, :3], y)
    given = {"auc": (x[:, 0].sigmoid(), y == 1), "confusion": classes, "pearson": (x[:, 0], x[:, 1])}
    return {"loss": errors(net, x, y), "macro": classes, **given}


@pytest.mark.parametrize("pause", [1, 2, 3])
def test_torchmetrics_are_exact_across_a_resume(tmp_path, pause):
    for limit in ({"batches": pause}, {"epochs": 2}):
        trainer, model = trainer_of(run_dir=tmp_path), model_of(scoring, metrics=metric_objects())
        trainer.train(model, **limit)
    result, given = trainer.evaluate(model), scoring(network(), {"samples": X, "labels": Y})
    expected = {name: each(*given[name]) for name, each in metric_objects().items()}
    expected |= {f"macro/{name}": value for name, value in expected.pop("macro").items()}
    lines = read_log(tmp_path)
    assert len(lines) == 3
    for line in [*lines, result]:
        assert_close({name: torch.tensor(line[name]) for name in expected}, expected)


def test_a_metric_added_in_mid_epoch_waits_for_the_next(tmp_path, caplog):
    trainer_of(run_dir=tmp_path).train(model_of(lambda *given: collecting(*given)["loss"]), batches=1)
    trainer_of(run_dir=tmp_path).train(model_of(collecting, metrics={"seen": Collect()}), epochs=2)
    assert [line.get("seen") for line in read_log(tmp_path)] == [None, X[:, 0].tolist()]
    assert "from the next epoch on" in caplog.text


def test_a_step_cut_short_by_an_error_is_not_counted_twice(tmp_path):
    faults = iter([False, True])
    failing = at("on_batch_begin", lambda _: 1 / (not next(faults, False)))
    trainer = trainer_of(failing, run_dir=tmp_path, accumulate=2)
    model = model_of(collecting, metrics={"seen": Collect()})
    with pytest.raises(ZeroDivisionError):
        trainer.train(model, epochs=1)
    trainer.train(model, epochs=1)
    assert read_log(tmp_path)[0]["seen"] == X[:, 0].tolist()


def test_lists_stay_strict_json_and_out_of_the_progress_line(tmp_path, capsys):
    model = model_of(
        lambda _, batch: {"seen": batch["labels"] * math.nan, "one": 1}, metrics={"seen": Collect()}
    )
    trainer_of(run_dir=tmp_path, progress=True).evaluate(model)
    assert read_log(tmp_path)[0]["seen"] == [None] * 11
    assert capsys.readouterr().err == "epoch 0, test: one 1 (11 samples)\n"
