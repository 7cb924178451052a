import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
import zarr
from pyarrow import parquet

from headrace.scripts import main
from headrace.stages import open_data
from support.command import customers, held_out, predict, refused, train, write_csv
from support.format_1 import STORED
from support.stripes import write_stripes

RNG = np.random.default_rng(0)
NEW = customers(40, seed=1)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("customers")):
        write_csv("data.csv", customers())
        train('data.csv --labels churn --epochs 3 --option missing=["-999"]')
    return folder / "run"


@pytest.fixture
def run(trained):
    write_csv("new.csv", NEW)
    return shutil.copytree(trained, Path("run"))


@pytest.fixture
def refusal(capsys):
    return lambda command: refused(command, capsys, "predict")


def loss_of(found, labels):
    chances = np.float64([found[f"probability_{label}"][row] for row, label in enumerate(labels)])
    return pytest.approx(-np.log(chances[held_out(len(labels))]).mean(), rel=1e-3)


def test_new_customers_get_their_classes_with_or_without_labels(run, capsys):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    found = predict("new.csv")
    assert list(found) == ["CustomerID", "email", "prediction", "probability_no", "probability_yes"]
    assert (found["prediction"], found["email"]) == (NEW["churn"], NEW["email"])
    assert "Weights: run/checkpoints/step-000000000015.zarr" in capsys.readouterr().out
    for labels in ({}, {"churn": [""] * 40}):
        reversed_inputs = {name: NEW[name] for name in list(NEW)[-2::-1]}
        write_csv("new.csv", {"faulty": ["x", *range(39)]} | reversed_inputs | labels)
        assert predict("new.csv") == found
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before
    assert {path.name for path in Path().iterdir()} == {"run", "new.csv"}


def test_every_format_gives_the_same_rows(run):
    found = predict("new.csv")
    parquet.write_table(pa.table(NEW | {"age": [age or None for age in NEW["age"]]}), "new.parquet", 7)
    assert main(["convert", "new.csv", "new.zarr"]) == 0
    assert predict("new.parquet") == predict("new.zarr") == found
    for out in ("out.parquet", "out.zarr"):
        assert main(["predict", "run", "new.parquet", out]) == 0
    group = zarr.open_group("out.zarr")
    for table in (parquet.read_table("out.parquet").to_pydict(), {x: group[x][:].tolist() for x in found}):
        assert (table["CustomerID"], table["prediction"]) == (NEW["CustomerID"], NEW["churn"])
        assert table["probability_yes"] == pytest.approx(np.float64(found["probability_yes"]))
    assert list(open_data("out.zarr").fields) == list(found)


def test_unseen_and_missing_values_are_filled_and_reported(run, capsys):
    mean = json.loads(Path("run/experiment.json").read_text())["samples"]["mean"][1]
    write_csv(
        "new.csv",
        {"plan": ["gold", "", "pro", "pro", "pro"], "age": [30] * 5, "spend": [9, 9, "", -999, mean]},
    )
    found = predict("new.csv")
    first, second, *rest = found["probability_yes"]
    assert (first, len(set(rest)), found["row"]) == (second, 1, list("12345"))
    said = capsys.readouterr().out
    assert "2 missing, filled with the training mean (no training row lacks it" in said
    assert "1 missing, taken as the average category; 1 unseen or rare in training ('gold')" in said


def test_marks_for_missing_values_hold_in_every_format(run, capsys):
    table = {"plan": ["-999", "pro", "pro"], "age": [30, -999, 30], "spend": [9.5, 9.5, -999]}
    write_csv("new.csv", table)
    parquet.write_table(pa.table(table), "new.parquet")
    np.savez("new.npz", **table)
    found = predict("new.csv")
    for name in ("new.parquet", "new.npz"):
        capsys.readouterr()
        assert predict(name) == found
        assert capsys.readouterr().out.count("1 missing") == 3


def test_text_stays_text_in_a_spreadsheet(run, capsys):
    risky = ["=1+1", "+cmd|' /C x'!A0", "-2+3", "@SUM(A1)", "007", "12345678901234567", "1E5", "3-4"]
    safe = ["7", "-1.5", "a=b", 'x,"y"\nz', "é"]
    write_csv("new.csv", {name: column[:13] for name, column in NEW.items()} | {"CustomerID": risky + safe})
    assert predict("new.csv")["CustomerID"] == [f"'{text}" for text in risky] + safe
    assert "'=1+1' is written after an apostrophe" in capsys.readouterr().out
    assert predict("new.csv --verbatim")["CustomerID"] == risky + safe


def test_columns_of_other_names_must_be_named(run, refusal):
    found = predict("new.csv")
    write_csv("other.csv", {name.replace("plan", "tier"): column for name, column in NEW.items()})
    assert "The run's inputs are 'plan', 'age', 'spend'" in refusal("run other.csv out.csv")
    assert "'email' in 'new.csv' does not hold numbers" in refusal(
        "run new.csv o.csv --samples plan,email,age"
    )
    assert "one for each" in refusal("run other.csv out.csv --samples tier,age")
    assert predict("other.csv --samples tier,age,spend") == found


def test_columns_without_names_are_not_taken_one_place_off(refusal):
    rows = np.c_[np.arange(50) % 2, RNG.integers(0, 9, (50, 2)), np.arange(50)]
    np.savetxt("data.csv", rows, "%d", ",")
    np.savetxt("new.csv", rows[:, 1:], "%d", ",")
    train("data.csv --labels 0 --epochs 1 --option header=false")
    assert "--samples 1,2" in refusal("run new.csv out.csv --option header=false")


@pytest.mark.parametrize("out", ["out.csv", "out.parquet", "out.zarr"])
def test_a_failure_leaves_nothing_and_nothing_is_overwritten(run, refusal, out):
    count = 2**16 + 1  # the fault comes after a block has been written
    spend = np.r_[np.ones(count - 1), 1e38 * 50]
    parquet.write_table(pa.table({"plan": ["pro"] * count, "age": spend, "spend": spend}), "huge.parquet")
    assert "row 65,537" in refusal(f"run huge.parquet {out}")
    assert {path.name for path in Path().iterdir()} == {"run", "new.csv", "huge.parquet"}

    def another_writer(*_):
        Path(out).write_text("mine")

    with torch.nn.modules.module.register_module_forward_hook(another_writer):
        assert "never overwritten" in refusal(f"run new.csv {out}")
    assert "never overwritten" in refusal(f"run new.csv {out}")
    assert Path(out).read_text() == "mine"


def test_a_folder_without_a_whole_run_is_refused(run, refusal):
    assert "no run of headrace train" in refusal("absent new.csv out.csv")
    record = json.loads(Path("run/experiment.json").read_text())
    Path("run/experiment.json").write_text(json.dumps(record | {"labels": {}}))
    assert "damaged" in refusal("run new.csv out.csv")


def test_a_tournament_predicts_with_its_best_trainer(run, refusal, capsys):
    for trainer in ("trainer-0", "trainer-1"):
        shutil.copytree(run / "checkpoints", run / trainer / "checkpoints")
    shutil.rmtree(run / "checkpoints")
    assert "no best trainer yet" in refusal("run new.csv out.csv")
    standings = json.loads((STORED / "tournament/standings.json").read_text())
    (run / "standings.json").write_text(json.dumps(standings | {"best": 1}))
    predict("new.csv")
    assert "Weights: run/trainer-1/" in capsys.readouterr().out


def test_responses_are_in_their_own_units():
    x = RNG.normal(size=200)
    truth = {"price": 5e8 + 1e3 * x, "tax": -x / 100}
    write_csv("data.csv", {"x": x} | truth)
    last = train("data.csv --responses price,tax --epochs 3")["validation"]
    found = predict("data.csv")
    errors = np.array([np.float64(found[f"predicted_{name}"]) - truth[name] for name in truth])
    assert np.abs(errors[:, held_out(200)]).mean() == pytest.approx(last["mae"], rel=1e-3)
    assert np.abs(errors[1]).mean() < 0.005


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_arrays_are_prepared_as_in_validation(dtype, refusal):
    images, labels = RNG.integers(0, 255, (40, 17, 16, 3)).astype(dtype), np.arange(40) % 3 * 5
    np.savez("data.npz", x=images, labels=labels * 1.0)
    last = train("data.npz --model lenet --epochs 1")["validation"]
    np.save("new.npy", np.moveaxis(images, -1, 1))
    assert last["loss"] == loss_of(predict("new.npy"), labels)
    np.save("other.npy", images.astype("float32" if dtype == "uint8" else "uint8"))
    assert "scaled differently" in refusal("run other.npy out.csv")


def test_photos_are_named_and_a_bad_one_may_be_left_blank(refusal):
    write_stripes("photos", 10, (70, 90))
    last = train("photos --model lenet --epochs 1")["validation"]
    found = predict("photos")
    assert last["loss"] == loss_of(found, [Path(path).parent.name for path in found["source"]])
    Path(found["source"][3]).write_bytes(b"broken")
    assert "--skip-bad" in refusal("run photos out.csv")
    blank = predict("photos --skip-bad 1")
    assert [column[3] for column in blank.values()] == [found["source"][3], "", "", ""]
    assert blank["prediction"][4:] == found["prediction"][4:]


def test_a_users_model_must_be_named_and_unchanged(refusal):
    np.savez("data.npz", samples=RNG.normal(size=(30, 3)), responses=RNG.normal(size=(30, 2)))
    code = "from torch.nn import *\ndef net(): return Sequential(Linear(3, 4), ReLU(), Linear(4, 2))\n"
    Path("mine.py").write_text(code)
    Path("changed.py").write_text(code.replace("ReLU", "Tanh"))
    train("data.npz --model mine.py:net --epochs 1")
    assert "--model FILE.py:net" in refusal("run data.npz out.csv")
    assert "other layers" in refusal("run data.npz out.csv --model changed.py:net")
    found = predict("data.npz --model mine.py:net")
    assert list(found) == ["row", "predicted_responses_0", "predicted_responses_1"]
