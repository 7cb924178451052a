"""Files that format 1 wrote, which every release must open. Mend the code, never the files."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

from headrace.scripts import main
from headrace.stages import open_data
from headrace.stages import transforms as T
from headrace.trainer import Model
from support import command, format_1, ranks
from support.format_1 import STORED
from support.training import Rows, read_log

EXPECTED = json.loads((STORED / "expected.json").read_text())
STATES = json.loads((STORED / "loaders.json").read_text())
SAVED_STEP = 6


def near(value):
    """Processors and rank counts differ in the order of their sums."""
    if isinstance(value, dict):
        return {key: near(item) for key, item in value.items()}
    if isinstance(value, list):
        return [near(item) for item in value]
    return pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value


def check_log(run_dir):
    lines = read_log(run_dir)
    pairs = zip(lines, EXPECTED["metrics"], strict=True)
    assert [{key: line[key] for key in old} for line, old in pairs] == near(EXPECTED["metrics"])


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


def test_the_run_resumes_on_one_rank(copy):
    result, (first, second) = format_1.train(copy / "run", epochs=3), (x["run"] for x in EXPECTED["ranks"])
    assert [batch[0::2] for batch in result["batches"]] == first["batches"][SAVED_STEP:]
    assert [batch[1::2] for batch in result["batches"]] == second["batches"][SAVED_STEP:]
    assert (result["weights"], result["state"]) == (near(first["weights"]), first["state"])
    check_log(copy / "run")


@pytest.mark.parametrize(
    ("reader", "mask", "fields", "named"),
    [
        (open_data, (2, 2), None, True),
        (lambda columns: Rows(**columns), (2, 2), None, True),
        (open_data, (2, 2), "samples", False),
        (open_data, (), None, False),
    ],
)
def test_a_resume_says_that_masks_now_move(copy, monkeypatch, caplog, reader, mask, fields, named):
    def pictures(count):
        images, masks = format_1.waves(count, 1, 2, 2), np.ones((count, *mask), bool)
        return reader({"samples": images, "labels": np.arange(count) % 3, "mask": masks})

    monkeypatch.setattr(format_1, "pictures", pictures)
    for name in ("RandomCrop", "RandomHorizontalFlip"):
        monkeypatch.setattr(T, name, partial(getattr(T, name), fields=fields))
    format_1.train(copy / "run", batches=SAVED_STEP + 1)
    assert ("fields='samples' in RandomCrop, RandomHorizontalFlip leaves any masks" in caplog.text) == named


def test_the_run_and_the_tournament_resume_on_two_ranks(copy):
    program = """
        from support.format_1 import compete, train
        report({"run": train("run", epochs=3), "tournament": compete("tournament", 8)})
    """
    for rank, (result, old) in enumerate(
        zip(ranks.reports(2, program, copy), EXPECTED["ranks"], strict=True)
    ):
        rest = {key: old["run"][key][SAVED_STEP:] for key in ("batches", "draws")}
        assert result == near(old | {"run": old["run"] | rest})
        rounds = zip(
            read_log(copy / f"tournament/trainer-{rank}", "tournament.jsonl"),
            EXPECTED["rounds"][rank],
            strict=True,
        )
        assert [{key: line[key] for key in was} for line, was in rounds] == near(EXPECTED["rounds"][rank])
    check_log(copy / "run")


def test_the_weights_load_alone():
    model = Model(format_1.network(), format_1.classify)
    assert len(model.weights.load(STORED / "run").loaded) == 5
    final = EXPECTED["ranks"][0]["run"]["weights"]
    # The buffer, and the bias that was frozen before the save.
    assert [model.module.scale.item(), *model.module[1].bias.tolist()] == near([final[0], *final[13:16]])


def test_a_run_of_the_command_predicts_and_resumes_on_its_own_inputs(copy, monkeypatch):
    """Version 0.1 ran this with --epochs 1. It trained on the ids, and left out the text."""
    monkeypatch.chdir(copy / "command")
    found, truth = command.predict("customers.csv"), np.loadtxt("customers.csv", str, delimiter=",")[1:, -1]
    chances = np.float64([found[f"probability_{label}"][row] for row, label in enumerate(truth)])
    assert -np.log(chances[command.held_out(60)]).mean() == near(command.records()[-1]["loss"])
    assert found["id"] == [str(row + 1) for row in range(60)]
    last = command.train("customers.csv --labels churn --batch-size 16 --epochs 2")
    assert last["validation"]["loss"] == near(0.235731)  # as in version 0.1's unbroken run


def test_the_logs_make_a_report(copy, capsys):
    assert main(["report", str(copy / "run")]) == 0
    assert "largest" in (copy / "run/report.html").read_text()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("name", STATES)
def test_a_loaders_state_leads_to_the_same_batches(name):
    with format_1.LOADERS[name]() as loader:
        loader.load_state_dict(STATES[name]["state"])
        assert format_1.take(loader, 5) == STATES[name]["next"]
        assert loader.state_dict().get("skipped") == ([3, 9] if name == "skip_bad" else None)


def test_the_converted_stores_hold_their_table():
    assert format_1.table_values(STORED / "columns.zarr") == {
        "kind": ["owl", "emu", "owl"],
        "wing": [31.5, 20, -0.25],
        "mass": [450, 36000, 470],
        "note": ["a", "é", "ccc"],
    }
    samples = [[31.5, 450], [20, 36000], [-0.25, 470]]
    assert format_1.table_values(STORED / "fields.zarr") == {"samples": samples, "labels": [1, 0, 1]}
    reader = open_data(STORED / "fields.zarr")
    assert (reader.fields["labels"].classes, reader.slice_points("samples")) == (("emu", "owl"), [0, 1, 2])
