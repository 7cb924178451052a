import logging
import math
import os
import pty
import sys
import termios

import pytest

from headrace.trainer._reporting._terminal import Terminal
from headrace.trainer._reporting._timing import Clocks
from headrace.trainer._reporting._whole_call import Judgement
from support import stage_lines
from support.training import classify, make_model, make_trainer, read_log


def training_lines(folder):
    return [line for line in read_log(folder, "stages.jsonl") if line["mode"] == "train"]


def test_values_that_are_not_finite_are_logged_as_null(tmp_path):
    model = make_model(lambda module, batch: {"nan": math.nan, "inf": math.inf, "one": 1})
    make_trainer(tmp_path).evaluate(model)
    assert read_log(tmp_path) == [
        {"mode": "test", "epoch": 0, "step": 0, "samples": 7, "nan": None, "inf": None, "one": 1}
    ]


def test_a_torn_line_is_removed(tmp_path):
    make_trainer(tmp_path).train(make_model(), epochs=1)
    for name in ("metrics.jsonl", "stages.jsonl"):
        with (tmp_path / name).open("a") as file:
            file.write('{"mode": "tra')
    make_trainer(tmp_path).train(make_model(), epochs=2)
    assert [line["epoch"] for line in read_log(tmp_path)] == [1, 1, 2, 2]
    assert len(read_log(tmp_path, "stages.jsonl")) == 4


def test_a_foreign_metrics_file_is_refused_and_kept(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"mine": 1}\n')
    with pytest.raises(ValueError, match="Line 1 of"):
        make_trainer(tmp_path).train(make_model(), epochs=1)
    assert read_log(tmp_path) == [{"mine": 1}]


def test_the_shortest_run_reports_its_stages(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "headrace.trainer"):
        make_trainer(tmp_path).train(make_model(), batches=1)
    [line] = training_lines(tmp_path)
    assert (line["rank"], line["mode"], line["model"], line["step"]) == (0, "train", "model", 1)
    assert line["stages"]["compute"]["samples"] == 8
    assert line["bottleneck"] in line["stages"]
    assert "Global batch size 8, local batch size 8" in caplog.messages[0]
    assert "samples/s" in caplog.text and line["advice"] in caplog.text
    [status] = read_log(tmp_path, "status.json")
    assert caplog.messages.count(f"Over the whole call, {status['verdict']['advice']}") == 1


def test_long_passes_report_at_intervals(tmp_path, capsys):
    with stage_lines.reporting_by(longest_interval=0, between_lines=0):
        make_trainer(tmp_path, progress=True).train(make_model(), batches=2)
    assert [line["step"] for line in training_lines(tmp_path)] == [1, 2]
    assert "epoch 1, train, batch 2 of 3: loss" in capsys.readouterr().err


def test_progress_is_plain_lines_away_from_a_terminal(capsys):
    make_trainer().train(make_model(classify), epochs=1)
    assert capsys.readouterr() == ("", "")
    make_trainer(progress=True).train(make_model(), epochs=1)
    *lines, verdict = capsys.readouterr().err.splitlines()
    assert [line.split(":")[0] for line in lines] == ["epoch 1, train", "epoch 1, validation"]
    assert " this run" in verdict


def test_a_resumed_run_says_so_once_even_with_nothing_left_to_do(tmp_path, capsys):
    def resumed(*totals):
        trainer, model = make_trainer(tmp_path, progress=True), make_model()
        for epochs in totals:
            trainer.train(model, epochs=epochs)
        return [line for line in capsys.readouterr().err.splitlines() if "Resumed" in line]

    assert resumed(1, 2) == []
    assert resumed(1, 2) == resumed(1, 2, 3) == [f"Resumed {tmp_path} at step 6; epochs finished: 2"]


@pytest.mark.parametrize(
    ("limit", "lost", "trained", "shown"),
    [
        ("compute", 0, True, ["data loading is not the limit; ADVICE"]),
        ("read", 0.2, True, ["waiting for read limits this run, but has cost only 0.20 s."]),
        ("read", 4, True, ["ADVICE", "ADVICE"]),
        ("read", 4, False, []),
        ("read", 6, False, ["ADVICE", "ADVICE"]),
    ],
)
def test_a_call_ends_with_a_verdict(capsys, caplog, limit, lost, trained, shown):
    whole, terminal = Judgement(limit, 2, "ADVICE", lost, activity="training"), Terminal(Clocks(), aloud=True)
    with caplog.at_level(logging.INFO, "headrace.trainer"):
        terminal.conclude(whole, trained=trained)
        terminal.conclude(whole, trained=trained)
    assert capsys.readouterr().err.splitlines() == shown
    assert caplog.messages.count("Over the whole call, ADVICE") == 2


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    screen, keyboard = pty.openpty()
    termios.tcsetwinsize(keyboard, (24, 120))
    with os.fdopen(keyboard, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        make_trainer(progress=True).train(make_model(), epochs=1)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as output:
        while b"(11 samples)" not in shown:
            shown += output.read(4096)
    assert b"| 1/3 [" in shown


def test_loading_is_not_cleared_while_compute_waits_for_it(capsys):
    whole = Judgement("compute", 2, "ADVICE", 0, activity="training", fed=False)
    Terminal(Clocks(), aloud=True).conclude(whole, trained=True)
    assert capsys.readouterr().err == "ADVICE\n"
