import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from support import warm
from support.training import Average, at, make_model, make_trainer, read_log, weights

SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]

SCRIPT = """
import os, signal, sys
from headrace.trainer import Checkpoint
from support.training import Average, at, make_model, make_trainer

def wait(context):
    print(os.getpid(), flush=True)
    {waiting}

trainer = make_trainer(sys.argv[1], Checkpoint(steps={every}), Average(), at({hook!r}, wait, step={step}))
{training}
"""
TRAIN = "trainer.train(make_model(), epochs=3)"


def start(run_dir, hook, step, waiting="sys.stdin.readline()", every=1, training=TRAIN):
    """A job that waits for a line of input in the hook at that step. Its `send` takes a signal."""
    script = SCRIPT.format(hook=hook, step=step, waiting=waiting, every=every, training=training)
    job = subprocess.Popen(
        [*warm.python(), "-c", script, run_dir],
        env=warm.environment() | {"OMP_NUM_THREADS": "1"},
        cwd=run_dir,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    line = job.stdout.readline()
    assert line, job.communicate()[1]
    job.send = partial(os.kill, int(line))
    return job


def finish(run_dir, *callbacks):
    model, average = make_model(), Average()
    make_trainer(run_dir, average, *callbacks).train(model, epochs=3)
    return json.dumps([weights(model), read_log(run_dir), average.state["batches"]])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return finish(tmp_path_factory.mktemp("unbroken"))


def test_a_killed_job_resumes_bit_for_bit_and_its_lock_blocks_nobody(tmp_path, unbroken):
    # The second kill comes while the checkpoint of the step before is being written.
    with start(tmp_path, "on_epoch_end", 3) as job:
        with pytest.raises(RuntimeError, match="in use by another trainer"):
            finish(tmp_path)
        job.send(signal.SIGKILL)
    with start(tmp_path, "on_batch_begin", 7) as job:
        job.send(signal.SIGKILL)
    assert job.returncode == -signal.SIGKILL
    first_steps = []
    assert finish(tmp_path, at("on_train_begin", lambda c: first_steps.append(c.step))) == unbroken
    assert first_steps[0] > 3


def test_ctrl_c_ends_a_script_with_one_message(tmp_path, unbroken):
    with start(tmp_path, "on_backward_end", 3, every=3) as job:
        job.send(signal.SIGINT)
        errors = job.communicate("\n")[1]
    assert job.returncode == 130
    assert errors.startswith("Stopped by SIGINT at step 4. The run is saved") and errors.count("\n") == 1
    assert finish(tmp_path) == unbroken


def test_a_second_ctrl_c_exits_at_once(tmp_path):
    twice = "signal.raise_signal(signal.SIGINT); signal.raise_signal(signal.SIGINT); print('went on')"
    with start(tmp_path, "on_batch_begin", 1, twice) as job:
        assert job.stdout.read() == ""
        assert "second SIGINT" in job.stderr.read()
    assert job.returncode == 130


def test_no_later_signal_replaces_the_status(tmp_path):
    training = f"""
import atexit, threading

def launcher():
    signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGUSR1)
    print("survived", flush=True)

threading._register_atexit(launcher), atexit.register(launcher)
try:
    {TRAIN}
finally:
    launcher()
"""
    with start(
        tmp_path, "on_batch_begin", 1, "signal.raise_signal(signal.SIGUSR1)", training=training
    ) as job:
        assert job.stdout.read() == "survived\n" * 3
    assert job.returncode == 75


def test_a_script_that_catches_the_exit_can_still_be_terminated(tmp_path):
    training = f"try: {TRAIN}\nexcept SystemExit: pass\nsignal.raise_signal(signal.SIGTERM)"
    with start(
        tmp_path, "on_batch_begin", 1, "signal.raise_signal(signal.SIGUSR1)", training=training
    ) as job:
        job.communicate()
    assert job.returncode == -signal.SIGTERM


@pytest.fixture
def own_handler():
    def handler(number, frame):
        raise AssertionError("the script's own handler was called")

    before = [signal.signal(number, handler) for number in SIGNALS]
    yield handler
    for number, previous in zip(SIGNALS, before, strict=True):
        signal.signal(number, previous)


@pytest.mark.parametrize(
    ("number", "hook", "place", "step", "lines"),
    [
        (signal.SIGTERM, "on_batch_begin", {"step": 4}, 5, 2),
        (signal.SIGUSR1, "on_backward_end", {"step": 5}, 6, 2),
        (signal.SIGTERM, "on_batch_begin", {"step": 6, "mode": "validation"}, 6, 3),
        (signal.SIGTERM, "on_epoch_end", {"step": 9}, 9, 6),
    ],
)
def test_a_signal_saves_and_asks_to_be_requeued(
    tmp_path, caplog, unbroken, own_handler, number, hook, place, step, lines
):
    with pytest.raises(SystemExit) as stopped:
        finish(tmp_path, at(hook, lambda _: signal.raise_signal(number), **place))
    assert stopped.value.code == 75
    assert f"Stopped by {number.name} at step {step}." in caplog.text
    assert len(read_log(tmp_path)) == lines
    assert [signal.getsignal(each) for each in SIGNALS] == [own_handler] * 3
    assert finish(tmp_path) == unbroken


def test_a_prompt_survives_ctrl_c_and_can_go_on(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    whole, model = make_model(), make_model()
    make_trainer().train(whole, epochs=2)
    trainer = make_trainer(None, at("on_backward_end", lambda _: signal.raise_signal(signal.SIGINT), step=1))
    with pytest.raises(KeyboardInterrupt):
        trainer.train(model, epochs=2)
    trainer.train(model, epochs=2)
    assert weights(model) == weights(whole)


def test_training_works_off_the_main_thread(tmp_path, unbroken):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(finish, tmp_path).result() == unbroken
