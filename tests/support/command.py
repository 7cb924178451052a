"""`headrace train` and `predict`, run in this process and in the current folder."""

import csv
import json
from pathlib import Path

import numpy as np

from headrace.scripts import main
from headrace.stages import open_data, split


def records(run_dir="run"):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def train(command, run_dir="run"):
    """The last record of each mode."""
    assert main(["train", *command.split(), "--run-dir", run_dir]) == 0
    return {record["mode"]: record for record in records(run_dir)}


def predict(command, out="out.csv", run_dir="run"):
    """The columns of the CSV file that it writes, which is then removed."""
    assert main(["predict", run_dir, *command.split(), out]) == 0
    with Path(out).open(newline="", encoding="utf-8") as file:
        names, *rows = csv.reader(file)
    Path(out).unlink()
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def write_csv(path, columns):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def customers(count=300, seed=0):
    """Those on the plan `basic` leave, and no other column tells."""
    rng = np.random.default_rng(seed)
    plans = rng.choice(["basic", "plus", "pro"], count).tolist()
    return {
        "CustomerID": (70_000 + rng.permutation(9 * count)[:count]).tolist(),
        "email": [f"user{seed}.{row}@example.org" for row in range(count)],
        "plan": plans,
        "age": ["" if row == 5 else age for row, age in enumerate(rng.integers(18, 80, count).tolist())],
        "spend": rng.normal(50, 15, count).round(2).tolist(),
        "churn": ["yes" if plan == "basic" else "no" for plan in plans],
    }


def held_out(count):
    """Whether each of `count` samples is kept for validation, by default."""
    part = split(open_data({"row": np.arange(count)}), validation=0.1)["validation"]
    return np.isin(np.arange(count), part.read(np.arange(len(part)))["row"])


def experiment():
    return json.loads(Path("run/experiment.json").read_text())


def refused(command, capsys, subcommand="train"):
    """The one line with which the command fails."""
    capsys.readouterr()
    assert main([subcommand, *command.split()]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("headrace: ")
    return line
