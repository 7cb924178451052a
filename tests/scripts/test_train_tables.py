import json
from pathlib import Path

import numpy as np
import pytest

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
        "kelvin": 273 + ROWS,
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
