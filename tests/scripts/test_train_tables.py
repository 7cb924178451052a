import json
from pathlib import Path

import numpy as np
import pytest

from headrace.scripts import main
from headrace.stages import open_data
from support.command import customers, experiment, held_out, predict, refused, train, write_csv

RNG = np.random.default_rng(0)
ROWS = np.arange(200)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_text_column_decides_among_ids_and_a_gap(capsys):
    write_csv("data.csv", table := customers())
    assert train("data.csv --labels churn --epochs 3")["validation"]["accuracy"] == 1
    assert capsys.readouterr().out.splitlines()[:5] == [
        "Left out, because it identifies rows: 'CustomerID'",
        "Left out, because its text hardly repeats: 'email'",
        "Numbers, standardised; 1 missing, filled with the training mean and flagged: 'age'",
        "Numbers, standardised: 'spend'",
        "Categories ('basic', 'plus', 'pro'): 'plan'",
    ]
    ages = np.array([age or np.nan for age in table["age"]])[~held_out(300)]
    saved = experiment()["samples"]
    assert [saved["mean"][0], saved["deviation"][0]] == pytest.approx([np.nanmean(ages), np.nanstd(ages)])


def test_only_ids_are_left_out():
    inputs = {
        "depth": np.sort(RNG.normal(size=200)),
        "price": RNG.permutation(10**6)[:200],
        "reynolds_number": 1000 + 50 * ROWS,
        "kelvin": 273 + ROWS // 2,
        "year": 1800 + ROWS,
        "day": 1 + ROWS,
        "slot": ROWS % 150,
        "paid": 7 * ROWS,
        "store_id": ROWS % 4,
        "salary": RNG.integers(20_000, 21_000, 200),
        "hertz": 10_000 + 5 * ROWS,
        "region": np.sort(RNG.choice(["north", "NA"], 200)),
    }
    others = {
        "n": ROWS,
        "shuffled": 1 + RNG.permutation(200),
        "id": 1900 + ROWS,
        "Account No.": 3 * RNG.permutation(200),
        "sku": 300 + ROWS,
        "kundennr": 50_001 + ROWS,
        "policy": 700_000 + RNG.permutation(900)[:200],
        "zip": RNG.integers(1000, 99_999, 200),
        "PhoneNumber": RNG.integers(10**9, 10**10, 200),
        "ticket": [f"T-{row}" for row in ROWS],
        "joined": np.datetime64("2020-01-01") + ROWS % 40,
    }
    write_csv("data.csv", others | inputs | {"labels": ROWS // 100})
    train("data.csv --epochs 1")
    assert experiment()["settings"]["fields"]["samples"] == list(inputs)
    train("data.csv --epochs 1 --samples id,region", "named")
    assert json.loads(Path("named/experiment.json").read_text())["samples"]["shape"] == [3]


@pytest.mark.parametrize("values", [273 + ROWS, 5 + RNG.permutation(900)[:200]], ids=["counted", "with gaps"])
def test_what_may_be_an_id_or_a_sweep_is_refused_until_it_is_named(values, capsys):
    write_csv("data.csv", {"probe": values, "x": ROWS % 7, "labels": ROWS // 100})
    message = refused("data.csv", capsys)
    assert "'probe' in" in message and "an id or a measurement" in message
    train("data.csv --epochs 1 --samples probe,x")
    assert experiment()["samples"]["shape"] == [2]
    for name, inputs in {"probe_step": 2, "probe_id": 1}.items():
        write_csv(f"{name}.csv", {name: values, "x": ROWS % 7, "labels": ROWS // 100})
        assert main(["train", f"{name}.csv", "--epochs", "1", "--run-dir", name]) == 0
        assert json.loads(Path(name, "experiment.json").read_text())["samples"]["shape"] == [inputs]


def test_codes_are_categories_however_they_are_written(capsys):
    zips = 2100 + ROWS % 20
    table = {"ZIPCode": [f"0{x}" for x in zips], "lines_of_code": ROWS % 3, "labels": zips % 2}
    write_csv("data.csv", table)
    train("data.csv --epochs 1 --lr 0.01")
    assert "Numbers, standardised: 'lines_of_code'\nCategories ('2100'," in capsys.readouterr().out
    assert train("data.csv --epochs 4 --test data.csv")["test"]["accuracy"] == 1
    write_csv("new.csv", table | {"ZIPCode": zips * 1.0})
    assert predict("new.csv") == predict("data.csv")
    train("data.csv --epochs 1 --samples ZIPCode,lines_of_code", "named")
    assert json.loads(Path("named/experiment.json").read_text())["samples"]["shape"] == [2]


@pytest.mark.parametrize("values", [[0, 0, 1, 2], ["a", "b"]])
def test_that_a_value_is_missing_can_be_learned(values):
    cells = [values[row // 2 % len(values)] if row % 2 else "" for row in ROWS]
    write_csv("data.csv", {"x": cells, "labels": ROWS % 2})
    assert train("data.csv --epochs 3 --lr 0.01")["validation"]["accuracy"] == 1


def test_categories_come_from_the_training_rows_and_hold_for_test_data(capsys):
    kinds = np.where(held_out(200), "c", np.array(["01", "a", "b", "d"])[ROWS % 4])
    write_csv("data.csv", {"kind": kinds, "labels": kinds == "01"})
    write_csv("test.csv", {"labels": [True] * 3, "kind": ["01"] * 3})
    assert train("data.csv --test test.csv --epochs 3 --lr 0.01")["test"]["accuracy"] == 1
    assert [*map(list, experiment()["samples"]["categories"])] == [["01", "a", "b", "d"]]
    assert "20 unseen or rare in training ('c')" in capsys.readouterr().out


def test_a_column_that_never_varied_has_no_effect():
    write_csv("data.csv", {"x": ROWS % 7, "fee": [5] * 200, "note": [""] * 200, "labels": ROWS % 2})
    write_csv("new.csv", {"x": [1, 1], "fee": [5, 900], "note": [3, 4000]})
    train("data.csv --epochs 1")
    assert len(set(predict("new.csv")["probability_1"])) == 1


def test_a_resume_equals_an_unbroken_run_and_refuses_other_categories(capsys):
    write_csv("data.csv", table := customers())
    whole = train("data.csv --labels churn --epochs 2", "whole")["validation"]["loss"]
    train("data.csv --labels churn --epochs 1")
    assert train("data.csv --labels churn --epochs 2")["validation"]["loss"] == whole
    table["plan"][1:15] = ["trial"] * 14  # rows that the checksum does not cover
    write_csv("data.csv", table)
    assert "other categories" in refused("data.csv --labels churn --epochs 3 --run-dir run", capsys)


def test_a_table_without_inputs_is_refused(capsys):
    write_csv("data.csv", {name: customers()[name] for name in ("CustomerID", "email", "churn")})
    assert "looks like an input" in refused("data.csv --labels churn", capsys)
    assert "hardly repeats" in refused("data.csv --labels churn --samples email", capsys)


@pytest.mark.parametrize("third", ["10001", "SW9"])
def test_a_row_is_predicted_alike_whatever_its_file_holds_and_however_it_is_typed(third, capsys):
    zips = ["01234", "90210", "", third] * 50
    write_csv("data.csv", {"zip": zips, "x": ROWS % 3, "labels": ROWS % 4})
    train("data.csv --epochs 1" + ' --option text=["zip"]' * (third == "SW9"))

    def chances(name, values):
        table = {"zip": values, "x": [1] * len(values)}
        write_csv(name, table) if name.endswith("csv") else np.savez(name, **table)
        return np.float64(predict(name)["probability_0"])

    *expected, unseen = chances("new.csv", [*zips[:3], "5"])
    assert np.diff(np.sort([*expected, unseen])).min() > 1e-5
    for name, values in [
        ("new.csv", ["01234", "90210", "NA", "SW1", "SW2", "SW3"]),
        ("new.csv", ["1234.0", "90,210", "", "SW1"]),
        ("new.npz", ["01234", "90210", "", "SW1"]),
        ("new.npz", [1234, 90210, np.nan, 5]),
    ]:
        capsys.readouterr()
        assert chances(name, values)[:4] == pytest.approx([*expected, unseen], abs=1e-6)
        assert f"1 missing, flagged; {len(values) - 3} unseen" in capsys.readouterr().out


def test_categories_that_are_one_number_stay_apart_and_truths_and_dates_match(capsys):
    table = {
        "a": ["07", "007", "x", "y"],
        "b": ["TRUE", "p", "q", "r"],
        "c": ["2020-01-01", "2020-01-02"] * 2,
    }
    write_csv("data.csv", {name: 50 * column for name, column in table.items()} | {"labels": ROWS % 4})
    train("data.csv --epochs 1")
    np.savez("new.npz", a=["07", "007", "7"], b=[True] * 3, c=np.array(["2020-01-01"] * 3, "M8[ns]"))
    capsys.readouterr()
    assert len(set(predict("new.npz")["probability_0"])) == 3
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "unseen" in line)
    assert "1 unseen or rare in training ('7')" in line and line.endswith(": 'a'")


@pytest.mark.parametrize("names", ["email plan age spend", "age spend", "zip age", "CustomerID zip", "plan"])
def test_a_converted_table_trains_as_its_source(names):
    table = customers() | {"zip": 2100 + np.arange(300) % 7}
    write_csv("data.csv", {name: table[name] for name in [*names.split(), "churn"]})
    assert main(["convert", "data.csv", "data.zarr", "--labels", "churn"]) == 0
    source = train("data.csv --labels churn --epochs 1", "source")
    assert train("data.zarr --epochs 1")["validation"]["loss"] == source["validation"]["loss"]


def test_refusals_about_text_call_it_text(capsys):
    write_csv("data.csv", customers() | {"labels": ROWS[:150].repeat(2) % 3})
    assert "'plan' (text, shape ())" in refused("data.csv --labels left", capsys)
    assert "holds text of shape ()" in refused("data.csv --responses plan", capsys)
    assert "type text" in refused("data.csv out.zarr --samples age --responses plan,spend", capsys, "convert")
    assert "input 'labels'" in refused("data.csv out.zarr --labels churn", capsys, "convert")


def test_the_option_for_classes_holds_for_a_table_of_several_columns():
    write_csv("data.csv", customers())
    assert (
        main(
            [
                "convert",
                "data.csv",
                "a.zarr",
                "--samples=age,plan",
                "--labels=churn",
                '--option=classes=["yes","no"]',
            ]
        )
        == 0
    )
    assert open_data("a.zarr").fields["labels"].classes == ("yes", "no")
