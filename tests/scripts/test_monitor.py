"""`headrace monitor`, on folders with known figures."""

import fcntl
import io
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest
import torch
from rich.cells import cell_len

from headrace.scripts import main
from headrace.stages import Loader
from headrace.trainer import Model, Trainer
from support import run_folders as folders
from support.run_folders import ADVICE, interval, results, stage, write_run

ENTER, LEAVE = "\x1b[?1049h", "\x1b[?1049l"


@pytest.fixture
def view(capsys, monkeypatch):
    """The monitor's output; with single spaces between words, unless `raw`."""
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def view(folder, *options, width=120, raw=False):
        monkeypatch.setenv("COLUMNS", str(width))
        assert main(["monitor", str(folder), *options]) == 0
        output = capsys.readouterr().out
        return output if raw else " ".join(output.split())

    return view


def test_a_running_job_shows_its_figures(view, tmp_path):
    now = time.time()
    stages = [interval(100, time=now - 2000), interval(200, time=now - 1000)]
    text = view(write_run(tmp_path, stages=stages, state="running", time=now + 20))
    for expected in [
        "RUNNING",
        "30% 3 of 10 epochs, step 300 of 1,000, about 1 h 57 min left",
        f"Verdict: {ADVICE}",
        "metric train validation trend loss 0.5 0.75 █▃▁",
        "read < 640 90% 0% 10%",
        "compute 640 40% 60% 0%",
        "4 2.5 MB 50% 20 ms 50 ms",
        "Compute waits 60% for data, 20% for other ranks, 1% for checkpoints.",
        "Store: 75% hits, holds 2 GB, exchanges 5 MB/s.",
    ]:
        assert expected in text


def test_what_a_real_trainer_writes_is_understood(view, tmp_path):
    def step(module, batch):
        if batch.epoch == 2:
            raise ArithmeticError("planted")
        return {"loss": module(batch["samples"]).sum(1) * 0 + 7}

    net = torch.nn.Linear(1, 1)
    trainer = Trainer({"train": Loader(torch.ones(8, 1), 2)}, run_dir=tmp_path, accumulate=2)
    with pytest.raises(ArithmeticError):
        trainer.train(Model(net, step, optimizer=torch.optim.SGD(net.parameters())), epochs=4)
    text = view(tmp_path)
    assert re.search(r"FAILED.*ArithmeticError: planted.*50% 2 of 4 epochs, step 4 of 8.*loss 7 ", text)
    assert re.search(r"compute (< )?[\d,.]+ \d+% \d+% \d+% .*Compute waits \d+% for data", text)
    assert "left out" not in text
    assert main(["report", str(tmp_path)]) == 0
    assert "compute: use of time" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_time_left_is_to_the_first_limit_and_ignores_earlier_launches(view, tmp_path):
    now = time.time() + 20
    stages = [interval(100, time=now - 90_000), interval(200, time=now - 3600)]
    running = {"stages": stages, "state": "running", "time": now, "started": now - 7200}
    assert "about 2 h 0 min left" in view(write_run(tmp_path, limits={"batches": 500}, **running))
    limits = {"batches": 500, "seconds": 9000}
    assert "80% 3 epochs, step 300 of 500, about 30 min 0 s" in view(
        write_run(tmp_path, limits=limits, **running)
    )


@pytest.mark.parametrize(
    ("changes", "age", "expected"),
    [
        ({"state": "stopped"}, 7200, "STOPPED 2 h 0 min ago"),
        ({"state": "failed", "error": "OSError: disk full"}, 0, "OSError: disk full"),
        ({"state": "running"}, 7200, "SILENT for 2 h 0 min: the job was probably killed"),
        ({"state": "running", "interval": 3600}, 7200, "RUNNING as of 2 h 0 min ago"),
    ],
)
def test_states(view, tmp_path, changes, age, expected):
    assert expected in view(write_run(tmp_path, time=time.time() - age, **changes))


def test_means_weigh_intervals_by_their_length(view, tmp_path):
    lines = [
        interval(stages={"read": stage(busy, 0, 0, rate, s)})
        for busy, rate, s in [(1, 100, 90), (0, 1100, 10)]
    ]
    assert "read < 200 90%" in view(write_run(tmp_path, stages=lines))


def test_lines_that_version_0_1_merged_are_read(view, tmp_path):
    stages = {"read": stage(1, 0, 0, seconds=7200) | {"latency": None}}
    merged = interval(stages=stages, waits={}, store={"hit_rate": None, "memory": 0, "bytes_exchanged": 0})
    text = view(write_run(tmp_path, stages=[merged, interval(200)]))
    assert "last 2 h 0 min" in text and "read < 640 100%" in text and "left out" not in text


def test_the_latest_value_may_come_from_within_an_epoch(view, tmp_path):
    text = view(write_run(tmp_path, stages=[interval(350, values={"loss": 0.25})]))
    assert "loss 0.25 0.75" in text


def test_the_straggler_of_a_thousand_ranks_comes_first(view, tmp_path):
    text = view(folders.write_ranks(tmp_path, 1000, slow=617), raw=True)
    assert len(text.splitlines()) < 32
    assert re.search(r"slowest 8 of 1,000\)\n.*\n617 \(straggler\) +70% +1%", text)
    assert "rank 617)" in text and "Compute waits 70% for data" in text
    assert re.search(r"median +10% +60%", text)


def test_a_tournament_shows_its_best_trainer_unless_one_failed(view, tmp_path):
    text = view(folders.write_tournament(tmp_path, 20, best=17))
    assert "trainer 17 FINISHED" in text
    assert "17 (best) finished 300 0.15 0 of" in text
    assert "trainer 3 FINISHED" in view(tmp_path, "--trainer", "3")
    folders.write_status(tmp_path / "trainer-12", state="failed")
    assert re.search("trainer 12 FAILED.*20 trainers: 19 finished, 1 failed", view(tmp_path))


def test_only_the_end_of_a_long_log_is_read(view, tmp_path):
    log = write_run(tmp_path) / "metrics.jsonl"
    lines = log.read_bytes()
    with log.open("wb") as file:
        file.seek(2**34)  # a hole, which takes no room
        file.write(b"\n" + lines)
    assert "loss 0.5 0.75" in view(tmp_path)


def test_a_log_that_has_just_been_rotated_is_read_on_into_its_older_lines(view, tmp_path):
    old, new = interval(100, stages={"read": stage(1, 0, 0)}), interval(200, stages={"read": stage(0, 0, 0)})
    folders.write_lines(write_run(tmp_path, stages=[new]) / "stages.1.jsonl", [old])
    assert re.search("last 20 s.* read < 640 50%", text := view(tmp_path))
    assert "rotated" not in text
    # A rotation between the readings of the two files shows the same lines in both.
    folders.write_lines(tmp_path / "stages.1.jsonl", [new])
    assert re.search("last 10 s.* read < 640 0%", view(tmp_path))
    (tmp_path / "stages.jsonl").unlink()
    assert re.search("last 10 s.* read < 640 0%", view(tmp_path))


@pytest.mark.parametrize("name", ["stages.jsonl", "stages.1.jsonl"])
def test_a_pipe_in_place_of_a_log_is_not_waited_for(view, tmp_path, name):
    os.mkfifo(tmp_path / name)
    assert f"{name} cannot be read: it is a pipe." in view(tmp_path)


def test_a_folder_without_logs(view, tmp_path):
    assert "WAITING for the first logs" in view(tmp_path)
    write_run(tmp_path / "sky")
    (checkpoint := tmp_path / "sky/checkpoints/step-1.zarr").mkdir(parents=True)
    for named in (tmp_path, checkpoint.parent, checkpoint):
        assert f"Did you mean {tmp_path / 'sky'}?" in view(named, width=500)


def test_missing_keys_nulls_and_lists(view, tmp_path):
    stages = [
        {"time": 1, "stages": {"read": {"busy": None, "new": "key"}}, "waits": None, "advice": "Do so."}
    ]
    write_run(tmp_path, results([1.0, None], matrix=[[1, 2]]), stages)
    (tmp_path / "status.json").unlink()
    text = view(tmp_path)
    assert re.search("UNKNOWN.*Verdict: Do so.*loss not finite not finite.*read - - - -", text)
    assert "matrix" not in text and "left out" not in text


@pytest.mark.parametrize(
    "save",
    [
        lambda b: b"\xef\xbb\xbf" + b,
        lambda b: b.replace(b"\n", b"\r\n\r\n"),
        lambda b: b + b'{"mo',
        bytes.rstrip,
    ],
)
def test_harmless_differences_change_nothing(view, tmp_path, save):
    log = write_run(tmp_path, time=time.time() + 999) / "metrics.jsonl"
    clean = view(tmp_path)
    log.write_bytes(save(log.read_bytes()))
    assert view(tmp_path) == clean


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"\0\xff", "it is not valid JSON in UTF-8"),
        (b"[" * 9999, "it is not valid JSON in UTF-8"),
        (b"[1]", "it is not a JSON object"),
        (b'{"mode": "train"}', "it has no step"),
        (b'{"mode": "train", "step": 9, "loss": "1"}', "'1' is not a number"),
    ],
)
def test_a_damaged_line_is_named_and_the_rest_shown(view, tmp_path, line, cause):
    log = write_run(tmp_path) / "metrics.jsonl"
    log.write_bytes(log.read_bytes().replace(b"\n", b"\n" + line + b"\n", 1))
    (tmp_path / "status.json").write_bytes(line)
    text = view(tmp_path)
    assert f"metrics.jsonl line 2 is left out: {cause}." in text and "status.json is left out" in text
    assert "loss 0.5 0.75" in text


@pytest.mark.parametrize("command", ["monitor", "report"])
def test_wrong_input_is_refused(command, tmp_path, capsys):
    write_run(tmp_path / "new", format=2)
    for arguments, cause in [
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path / "new/status.json"], "is a file"),
        ([tmp_path / "new"], "has format 2"),
        ([tmp_path, "--trainer", "1"], "has no trainer 1"),
    ]:
        assert main([command, *map(str, arguments)]) == 1
        assert cause in capsys.readouterr().err


def test_names_stay_text(view, tmp_path):
    text = view(folders.write_named(tmp_path / "\x1b[2J", "[/b]\x1b[31m\u202e"), raw=True)
    assert text.replace("\n", "").isprintable()
    assert r"Verdict: [/b]\x1b[31m\u202e" in text


@pytest.mark.parametrize("width", [1, 20, 45, 80])
def test_lines_fit_a_narrow_terminal(view, tmp_path, width):
    text = view(folders.write_named(tmp_path, "損失" * 40), width=width, raw=True)
    assert 0 < max(map(cell_len, text.splitlines())) <= width


def test_an_ascii_terminal(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["monitor", str(write_run(tmp_path, results([2.0, 1.0], é=1)))]) == 0
    text = sys.stdout.buffer.getvalue().decode("ascii")
    assert "2.5x" in text and r"\xe9" in text and "##" in text


def test_neither_viewer_loads_torch_mpi_or_numpy(tmp_path):
    code = (
        "import json, sys; from headrace.scripts import main\n"
        "assert main(['monitor', '.']) == main(['report', '.']) == 0; print(json.dumps([*sys.modules]))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=write_run(tmp_path))
    assert not {"torch", "mpi4py", "numpy", "trio"} & set(json.loads(output.splitlines()[-1]))


class Terminal:
    """The monitor on a pseudo-terminal."""

    def __init__(self, folder):
        self._master, slave = pty.openpty()
        self.resize(40, 100)
        command = [sys.executable, "-m", "headrace.scripts", "monitor", folder]
        env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
        self.process = subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=env)
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def until(self, text):
        seen = b""
        while text.encode() not in seen:
            chunk = os.read(self._master, 1)
            assert chunk, seen
            seen += chunk
        return seen.decode()


def test_a_live_view_follows_the_run_and_the_terminal_until_the_end(tmp_path):
    with Terminal(tmp_path) as terminal:
        assert ENTER in terminal.until("WAITING")
        write_run(tmp_path, state="running", interval=3600)
        terminal.until("Store:")
        terminal.resize(6, 100)
        assert terminal.until("more lines)").rpartition("\x1b[H")[2].count("\n") == 5
        folders.write_status(tmp_path, state="failed", error="Out of memory")
        terminal.until(LEAVE)
        assert "Out of memory" in terminal.until("Store:")
        assert terminal.process.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_restores_the_terminal(tmp_path, number):
    with Terminal(write_run(tmp_path, state="running")) as terminal:
        terminal.until("Store:")
        terminal.process.send_signal(number)
        # A frame that the signal interrupted may be written again first.
        assert "\x1b[?25h" in terminal.until(LEAVE) + terminal.until("Store:")
        assert terminal.process.wait() == 0


def test_an_ended_run_is_printed_once_on_a_terminal(tmp_path):
    with Terminal(write_run(tmp_path)) as terminal:
        assert ENTER not in terminal.until("Store:")
        assert terminal.process.wait() == 0
