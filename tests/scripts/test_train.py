import fcntl
import io
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from headrace.scripts import main
from headrace.scripts._training import find_recipe
from support.command import experiment, held_out, refused, train

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
SIDE = (X[:, 0] > 0).astype(np.int64)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def refusal(capsys):
    return lambda command: refused(command, capsys)


def test_help_loads_no_torch_beside_a_users_modules():
    for name in ("trainer", "pipeline", "store"):
        Path(f"{name}.py").write_text("raise SystemExit(9)")
    command = [sys.executable, "-X", "importtime", "-m", "headrace.scripts", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--run-dir" in done.stdout
    assert "headrace.scripts._options" in done.stderr
    assert "torch" not in done.stderr


def test_it_ends_with_the_metrics_and_the_verdict(capsys):
    last = train("--epochs 1")
    ending = capsys.readouterr().out.partition("Final validation: ")[2]
    assert f"accuracy {last['validation']['accuracy']:.4f} (179 samples)" in ending
    assert "starved" in ending
    assert last["train"]["samples"] == 1618


def test_a_resumed_run_equals_an_unbroken_one_and_another_seed_does_not():
    whole = train("--epochs 2", "whole")["validation"]["loss"]
    train("--epochs 1")
    assert train("--epochs 2")["validation"]["loss"] == whole
    assert train("--epochs 2")["validation"]["loss"] == whole
    assert train("--epochs 2 --seed 1", "other")["validation"]["loss"] != whole


def test_initial_weights_follow_the_seed():
    np.savez("data.npz", samples=X, labels=SIDE)
    frozen = "data.npz --epochs 1 --lr 1e-30 --seed"
    first, again, other = (
        train(f"{frozen} {seed}", f"run{i}")["validation"] for i, seed in enumerate([3, 3, 4])
    )
    assert first["loss"] == again["loss"] != other["loss"]


def test_without_a_run_dir_each_run_is_new(capsys):
    np.savez("data.npz", samples=X, labels=SIDE)
    for number in (1, 2):
        assert main(["train", "data.npz", "--epochs", "1"]) == 0
        assert f"--run-dir runs/data-mlp-{number}" in capsys.readouterr().out
        assert list(Path(f"runs/data-mlp-{number}").glob("checkpoints/*.zarr"))


def test_a_resume_refuses_a_learning_rate_that_it_would_not_use(refusal):
    np.savez("data.npz", samples=X, labels=SIDE)
    train("data.npz --epochs 1 --lr 0.01")
    assert "--lr 0.01, not 0.5" in refusal("data.npz --epochs 2 --lr 0.5 --run-dir run")
    train("data.npz --epochs 2 --lr 0.01")
    train("data.npz --epochs 3")


def test_a_resume_names_the_option_that_restores_an_earlier_reading(refusal):
    for name, kinds in [("train.csv", "abc"), ("val.csv", "bc")]:
        rows = [f"{X[row, 0]},{kinds[row % len(kinds)]}" for row in range(30)]
        Path(name).write_text("\n".join(["x,labels", *rows]))
    as_before = 'val.csv --option classes=["b","c"]'
    train(f"{as_before} --epochs 1")
    assert "classes=['b', 'c']" in refusal("val.csv --epochs 2 --run-dir run")
    train(f"{as_before} --epochs 2")


@pytest.mark.parametrize("changed", ["samples", "labels"])
def test_a_resume_refuses_data_that_would_be_scaled_or_numbered_otherwise(changed, refusal):
    arrays = {"samples": X.copy(), "labels": SIDE.copy()}
    np.savez("data.npz", **arrays)
    train("data.npz --epochs 1")
    arrays[changed][1:10] = 7  # rows that the checksum does not cover
    np.savez("data.npz", **arrays)
    wanted = "another mean" if changed == "samples" else "other classes"
    assert wanted in refusal("data.npz --epochs 2 --run-dir run")


@pytest.mark.parametrize(
    ("options", "asked", "threads"), [("", False, 1), ("", True, 2), ("--batch-size 1024", False, 2)]
)
def test_small_steps_take_one_thread_unless_more_are_asked_for(options, asked, threads, monkeypatch, request):
    monkeypatch.setenv("OMP_NUM_THREADS", "2") if asked else monkeypatch.delenv("OMP_NUM_THREADS", False)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(torch.get_num_threads())):
        train(f"--epochs 1 {options}")
    assert (seen, torch.get_num_threads()) == ({threads}, 2)


def test_no_command_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "train,predict,monitor,report,inspect,convert" in capsys.readouterr().err


def test_a_name_that_the_output_cannot_encode_is_spelled_out(monkeypatch):
    np.savez("données.npz", samples=X, labels=SIDE)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    train("données.npz --epochs 1")
    assert rb"donn\xe9es.npz" in sys.stdout.buffer.getvalue()


def test_a_diverged_run_fails(refusal):
    assert "lower --lr" in refusal("--lr 1e30")


def test_a_folder_in_use_is_refused(refusal):
    Path("run").mkdir()
    with Path("run/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "in use" in refusal("--run-dir run")


def test_another_experiments_folder_is_refused_and_kept(refusal):
    np.savez("data.npz", samples=X, labels=SIDE, other=1 - SIDE)
    np.savez("new.npz", samples=X + 1, labels=SIDE)
    train("data.npz --epochs 1")
    before = experiment()
    assert "--seed 0, not 1" in refusal("data.npz --seed 1 --run-dir run")
    assert "'other'" in refusal("data.npz --labels other --run-dir run")
    assert "checksum" in refusal("new.npz --run-dir run")
    assert experiment() == before


@pytest.mark.parametrize(
    "labels",
    [
        2 * SIDE - 1,
        SIDE + 1.0,
        SIDE[:, None],
        SIDE > 0,
        SIDE.astype(np.uint8) * 200,
        np.array(["a", "b"])[SIDE],
    ],
    ids=["signs", "floats", "column", "bool", "gaps", "text"],
)
def test_labels_of_any_form_are_learned(labels):
    np.savez("data.npz", x=X * 1e4 + 1e12, y=labels)
    assert train("data.npz --labels y --epochs 3 --lr 0.01")["validation"]["accuracy"] >= 0.85
    assert experiment()["labels"]["classes"] == np.unique(labels).tolist()


@pytest.mark.parametrize("names", [np.array([5, 7]), np.array(["cat", "dog"])])
def test_test_data_that_lacks_a_class_keeps_the_numbering(names):
    np.savez("data.npz", samples=X, labels=names[SIDE])
    np.savez("test.npz", samples=X[SIDE == 1], labels=names[SIDE[SIDE == 1]])
    last = train("data.npz --test test.npz --validation 0 --epochs 3 --lr 0.01")
    assert set(last) == {"train", "test"}
    assert last["test"]["samples"] == SIDE.sum()
    assert last["test"]["accuracy"] >= 0.85


@pytest.mark.parametrize("options", ["--responses y", "--samples a,b --responses y,z"])
def test_regression_reports_errors_in_the_responses_units(options):
    y = 1000 * (X[:, 0] - X[:, 1]) + 5e4
    np.savez("data.npz", a=X[:, 0], b=X[:, 1] * 1e6, y=y, z=np.ones(300))
    last = train(f"data.npz {options} --epochs 5 --lr 0.003")["validation"]
    assert 1 < last["mse"] < 0.1 * y.var()


def test_scaling_comes_from_the_training_samples_alone():
    count = 140_000  # three blocks of the pass that measures them, each with a mean of its own
    x = np.random.default_rng(1).normal(size=(count, 3)) + np.linspace(0, 1, count)[:, None]
    training = ~held_out(count)
    np.savez("data.npz", samples=np.where(training[:, None], x, 1e3), labels=x[:, 0] > 0)
    last = train("data.npz --epochs 1 --batch-size 8192")
    np.testing.assert_allclose(experiment()["samples"]["mean"], x[training].mean(0))
    np.testing.assert_allclose(experiment()["samples"]["deviation"], x[training].std(0))
    assert last["train"]["loss"] < 5 < last["validation"]["loss"]


@pytest.mark.parametrize(
    ("shape", "dtype", "given"),
    [
        ((16, 20), np.uint8, [1, 16, 20]),
        ((17, 16, 3), np.uint8, [3, 17, 16]),
        ((17, 16, 3), np.float32, [3, 17, 16]),
        ((2, 16, 16), np.float64, [2, 16, 16]),
    ],
)
def test_lenet_fits_the_images(shape, dtype, given):
    images = RNG.integers(0, 50, (300, *shape)) + 200 * SIDE.reshape(-1, *[1] * len(shape))
    np.savez("data.npz", samples=images.astype(dtype), labels=SIDE)
    assert train("data.npz --model lenet --epochs 1")["train"]["samples"] == 270
    assert experiment()["samples"]["shape"] == given


def test_lenets_recipe():
    recipe = find_recipe("lenet")
    network = recipe.build((1, 28, 28), 10)
    weights, biases = list(network.parameters())[::2], list(network.parameters())[1::2]
    assert [weight.shape for weight in weights] == [
        (6, 1, 5, 5),
        (16, 6, 5, 5),
        (120, 256),
        (84, 120),
        (10, 84),
    ]
    assert weights[2].var().item() == pytest.approx(2 / 256, rel=0.1)
    assert not any(bias.any() for bias in biases)
    optimizer = recipe.optimizer(network.parameters(), lr=recipe.lr)
    assert isinstance(optimizer, torch.optim.SGD)
    assert (optimizer.defaults["lr"], optimizer.defaults["momentum"], recipe.epochs) == (0.01, 0.9, 5)


@pytest.mark.parametrize("function", ["sized", "fixed"])
def test_a_users_model(function):
    np.savez("data.npz", samples=X, labels=SIDE)
    Path("trainer.py").write_text(
        "from torch.nn import Linear\n"
        "def sized(shape, outputs): return Linear(shape[0], outputs)\n"
        "def fixed(): return Linear(3, 2)\n"
    )
    assert (
        train(f"data.npz --model trainer.py:{function} --lr 0.3 --epochs 2")["validation"]["accuracy"] >= 0.85
    )


@pytest.mark.parametrize(
    "code",
    [
        "int('mine')",
        "def make(): int('mine')",
        "from torch.nn import *\nclass Net(Linear):\n def forward(s, x): int('mine')\nmake=lambda:Net(1,1)",
    ],
)
def test_errors_in_a_users_file_keep_their_traceback(code):
    Path("net.py").write_text(code)
    with pytest.raises(ValueError, match="mine"):
        main(["train", "--model", "net.py:make"])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("other = 1", "no function 'make'"),
        ("def make(a, b, c): pass", "(shape, outputs)"),
        ("def make(): pass", "returned NoneType"),
        ("from torch.nn import *\ndef make(): return Sequential(Flatten(), Linear(64, 3))", "10 outputs"),
    ],
)
def test_a_users_model_of_the_wrong_form(code, message, refusal):
    Path("net.py").write_text(code)
    assert message in refusal("--model net.py:make")


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": X, "y": SIDE}, "", "'x' (float64, shape (3,)), 'y' (int64, shape ())"),
        ({"x": X, "w": X, "y": SIDE}, "--labels y", "--samples"),
        ({"x": X, "y": SIDE}, "--labels z", "no 'z'"),
        ({"x": X, "y": SIDE}, "--samples w --labels y", "'w'"),
        ({"x": X, "y": SIDE}, "--samples x,y --labels y", "given the answer"),
        ({"x\x1b[2J": X, "y": SIDE}, "--samples w --labels y", r"x\x1b[2J"),
        ({"x": X}, "", "nothing to predict"),
        ({"samples": X, "labels": X[:, 0]}, "", "--responses"),
        ({"samples": X, "labels": np.eye(2)[SIDE]}, "", "one-hot"),
        ({"samples": X, "labels": SIDE * 0}, "", "nothing to learn"),
        ({"samples": X[:0], "labels": SIDE[:0]}, "", "no samples"),
        ({"samples": np.where(np.arange(300)[:, None] == 17, np.nan, X), "labels": SIDE}, "", "sample 17 of"),
        ({"samples": X.astype(str), "labels": SIDE}, "", "real numbers"),
        ({"samples": X, "labels": SIDE}, "--validation 0.001", "less than one sample"),
        ({"samples": X, "labels": SIDE}, "--model resnet18", "needs images"),
        ({"samples": X, "labels": SIDE}, "--image-size 8", "uint8 images"),
        ({"samples": X, "labels": SIDE}, "--option colour=red", "no option 'colour'"),
        ({"samples": X, "labels": SIDE}, "--model lenet", "at least 16 by 16"),
        ({"samples": X, "labels": SIDE}, "--model resnet", "mlp, lenet, resnet18 or FILE.py:FUNCTION"),
        ({"samples": X, "labels": SIDE}, "--model absent.py:make", "absent.py"),
        ({"samples": X, "labels": SIDE}, "--test absent.npz", "absent.npz"),
        ({"samples": X, "labels": SIDE}, "--run-dir good.npz", "is a file"),
        ({"samples": X[:, :2], "labels": SIDE}, "--test good.npz", "shape (3,)"),
        ({"samples": X, "labels": SIDE + 1}, "--test good.npz", "the label 0"),
    ],
)
def test_mistakes_end_in_one_line_and_leave_no_run(arrays, options, message, refusal):
    np.savez("data.npz", **arrays)
    np.savez("good.npz", samples=X, labels=SIDE)
    assert message in refusal(f"data.npz {options}")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "options",
    [
        "--epochs 0",
        "--lr nan",
        "--validation 1",
        "--seed -1",
        "--option decimal",
        "--skip-bad -1",
        "--image-size 0",
        "--labels a --responses b",
    ],
)
def test_bad_options_end_with_status_2(options):
    with pytest.raises(SystemExit) as stop:
        main(["train", *options.split()])
    assert stop.value.code == 2


def test_a_second_job_leaves_the_record_of_one_that_has_no_checkpoint_yet(refusal):
    np.savez("data.npz", samples=X, labels=SIDE)
    Path("run").mkdir()
    Path("run/experiment.json").write_text('{"settings": {}}')
    with Path("run/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "in use" in refusal("data.npz --run-dir run")
    assert experiment() == {"settings": {}}


def test_a_record_that_no_run_wrote_is_refused(refusal):
    np.savez("data.npz", samples=X, labels=SIDE)
    train("data.npz --epochs 1")
    record, command = Path("run/experiment.json"), "data.npz --run-dir run"
    for text in ("", "[]", '{"settings": 1}', "[" * 100_000):
        record.write_text(text)
        assert "experiment.json is damaged" in refusal(command)
    os.truncate(record, 1 << 40)
    assert "experiment.json is damaged" in refusal(command)
    for plant in (lambda: record.symlink_to("../outside"), lambda: os.mkfifo(record)):
        record.unlink()
        plant()
        assert "is a link or a pipe" in refusal(command)
    assert not Path("outside").exists()
