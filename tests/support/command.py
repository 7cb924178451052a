"""`headrace train`, run in this process and in the current folder."""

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


def held_out(count):
    """Whether each of `count` samples is kept for validation, by default."""
    part = split(open_data({"row": np.arange(count)}), validation=0.1)["validation"]
    return np.isin(np.arange(count), part.read(np.arange(len(part)))["row"])


def experiment():
    return json.loads(Path("run/experiment.json").read_text())


def refused(command, capsys):
    """The one line with which the command fails."""
    capsys.readouterr()
    assert main(["train", *command.split()]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("headrace: ")
    return line
