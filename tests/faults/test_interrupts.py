"""Signals end a job whose reader is stuck, or whose queues are full."""

import os
import signal
import sys
import threading
import time
from functools import partial
from signal import SIGINT, SIGTERM, SIGUSR1

import pytest
import trio

from headrace.pipeline import Pipeline, Stage
from headrace.store import world
from headrace.trainer._team import _signals
from support import stuck
from support.ranks import run
from support.scenarios import check_scenarios, meet, on_leader, warnings_logged
from support.training import at, make_model, make_trainer, read_log, weights

SAVED = "Stopped by {} at step 10. The run is saved"
#: Where the stuck batch may overtake an earlier one, on a worker process or on another rank.
SAVED_SO_FAR = "Stopped by {} at step {steps}. The run is saved"
UNSAVED = "Stopped by {} without saving"
TRACEBACK, ONE_LINE = "Traceback", "Stopped by SIGINT on rank"

#: The ranks, the script, its loader, the signal, the ranks that get it, and how the one message begins.
QUICK = [
    (1, "train", "thread", SIGINT, [0], SAVED),
    (1, "train", "process", SIGTERM, [0], SAVED_SO_FAR),
    (1, "accumulate", "coroutine", SIGINT, [0], UNSAVED),
    (1, "loop", "preload", SIGINT, [0], TRACEBACK),
    (1, "loop", "blocked loop", SIGINT, [0], TRACEBACK),
    # One rank's request for the stuck sample may overtake the other's for the batch before it.
    (2, "train", "store", SIGINT, [0, 1], SAVED_SO_FAR),
    (2, "accumulate", "thread", SIGINT, [0], UNSAVED),
    (2, "loop", "node", SIGINT, [0, 1], ONE_LINE),
    (2, "command", "", SIGUSR1, [1], SAVED_SO_FAR),
]
KINDS = ("thread", "coroutine", "process", "stream", "store", "skip_bad")
OTHER_STEPS = {"process": SAVED_SO_FAR, "stream": "Stopped by {} at step 9."}
LONG = [
    *((1, "train", kind, SIGINT, [0], OTHER_STEPS.get(kind, SAVED)) for kind in KINDS),
    *((2, "train", kind, SIGINT, [0], SAVED_SO_FAR) for kind in KINDS),
    *((1, "loop", kind, SIGINT, [0], TRACEBACK) for kind in KINDS),
    *((2, "loop", kind, SIGINT, [0, 1], ONE_LINE) for kind in (*KINDS, "preload")),
    *((n, "validate", "thread", SIGINT, [0], "Stopped by {} at step 16. The run is saved") for n in (1, 2)),
    (1, "slow loop", "sound", SIGINT, [0], TRACEBACK),
    (2, "slow loop", "sound", SIGINT, [0, 1], ONE_LINE),
    (1, "command", "", SIGINT, [0], SAVED_SO_FAR),
    (2, "command", "", SIGINT, [0, 1], SAVED_SO_FAR),
    (4, "train", "thread", SIGTERM, [2], SAVED),
]


def interrupt(folder, ranks, use, kind, number, targets, message):
    """The seconds from the signal to the job's end."""
    with stuck.started(ranks, folder, use, kind) as (job, pids):
        if message == SAVED:  # on a busy machine, an earlier wait may look like the endless one
            stuck.wait_for(lambda: (folder / "steps").read_text() == "10", job)
        segments, sent = stuck.shared_memory_of(pids), time.monotonic()
        for rank in targets:
            os.kill(pids[rank], number)
        errors = job.communicate(timeout=60)[1]
        seconds = time.monotonic() - sent
    lines = [line for line in errors.splitlines() if not line.startswith("epoch ")]
    if message == TRACEBACK:
        assert job.returncode == -SIGINT, errors
        # Python prints an empty line of carets for a signal at a function's first instruction.
        assert [line for line in lines if line[:1].strip()] == [lines[0], "KeyboardInterrupt"], errors
    else:
        assert job.returncode == (130 if number == SIGINT else 75), errors
        lines = [line for line in lines if use != "command" or "limit" not in line]
        steps = (folder / "steps").read_text() if message == SAVED_SO_FAR else None
        assert len(lines) == 1 and lines[0].startswith(message.format(number.name, steps=steps)), errors
    assert any(folder.glob("run/checkpoints/*.zarr")) == ("at step" in message)
    stuck.assert_nothing_is_left(folder, segments)
    return seconds


@pytest.mark.parametrize("case", QUICK, ids=lambda case: "-".join(map(str, case[:3])))
def test_a_signal_ends_the_job_with_one_message(tmp_path, case):
    interrupt(tmp_path, *case)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_it_takes_under_five_seconds(tmp_path):
    """It needs a machine that is not busy."""
    seconds = {}
    for number, case in enumerate(QUICK + LONG):
        (folder := tmp_path / str(number)).mkdir()
        seconds[case[:4]] = interrupt(folder, *case)
    slowest = max(seconds, key=seconds.get)
    print(
        f"{len(QUICK + LONG)} jobs signalled; the slowest exit took {seconds[slowest]:.1f} s: {slowest[:3]}"
    )
    assert seconds[slowest] < 5


def test_a_ctrl_c_that_is_seen_as_a_wait_times_out_has_no_other_error_before_it():
    """On a busy machine that is chance. Here another thread gets the signal, so nothing wakes the wait."""
    main = threading.get_ident()

    async def interrupt_the_wait(item):
        while sys._current_frames()[main].f_code.co_name != "_next_slot":
            await trio.lowlevel.checkpoint()
        signal.pthread_kill(threading.get_ident(), SIGINT)
        await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt) as raised:
        list(Pipeline(range(1), Stage(interrupt_the_wait)))
    assert raised.value.__context__ is None


def test_a_second_ctrl_c_ends_all_ranks_at_once(tmp_path):
    with stuck.started(2, tmp_path, "accumulate", "thread") as (job, pids):
        segments = stuck.shared_memory_of(pids)
        for _ in range(2):
            os.kill(pids[0], SIGINT)
            time.sleep(0.3)  # two signals that are pending together count as one
        errors = job.communicate(timeout=60)[1]
    assert job.returncode != 0
    assert errors.strip() == "Stopped at once by a second SIGINT, without waiting for a checkpoint."
    assert segments
    stuck.assert_nothing_is_left(tmp_path, segments)


def stops_and_resumes(folder):
    """Only rank 0 gets the signal, and on two ranks only the other is stuck."""
    _signals._SECONDS_TO_GIVE_UP = 0.1
    first = meet(os.getpid())[0]

    def train(name, train="sound", validation="sound"):
        model = make_model()
        loaders = {"train": stuck.LOADERS[train](), "validation": stuck.LOADERS[validation]()}
        make_trainer(folder / name, **loaders).train(model, epochs=2)
        return weights(model), on_leader(read_log, folder / name)

    unbroken = train("unbroken")
    for mode, step in (("train", 10), ("validation", 16)):
        on_leader(partial((folder.parent / "stuck").unlink, missing_ok=True))
        if world().rank == world().size - 1:
            stuck.when_stuck(partial(os.kill, first, signal.SIGTERM))
        with warnings_logged() as messages, pytest.raises(SystemExit, match="75"):
            train(mode, **{mode: "coroutine"})
        assert len(messages) == 1 and f"at step {step}. The run is saved" in messages[0]
        assert train(mode) == unbroken


def slow_work_is_not_cut_off(folder):
    """A step and a save that each outlast every limit on waiting for data."""
    _signals._SECONDS_TO_GIVE_UP = _signals._SECONDS_TO_TERMINATE = 0.05
    rename = os.rename

    def slow_rename(source, target):
        time.sleep(0.4 if str(target).endswith(".zarr") else 0)
        rename(source, target)

    def slow_step(context):
        signal.raise_signal(SIGTERM)
        time.sleep(0.4 if world().rank == world().size - 1 else 0)

    os.rename = slow_rename
    with warnings_logged() as messages, pytest.raises(SystemExit, match="75"):
        make_trainer(folder, at("on_backward_end", slow_step, step=1)).train(make_model(), epochs=2)
    assert len(messages) == 1 and "at step 2. The run is saved" in messages[0]
    assert (folder / "checkpoints/step-000000000002.zarr").is_dir()


@pytest.mark.parametrize(("ranks", "joined_by"), [(1, None), (2, "mpi"), (2, "torch")])
def test_what_was_saved_resumes_bit_for_bit(tmp_path, ranks, joined_by):
    check_scenarios(ranks, tmp_path, stops_and_resumes, slow_work_is_not_cut_off, engine=joined_by)


def test_a_signal_in_the_last_evaluation_of_a_tournament_ends_all_trainers(tmp_path, engine):
    program = """
    import signal
    from headrace.scripts import main
    from headrace.trainer import Trainer
    evaluate = Trainer.evaluate
    def signalled(trainer, model, mode):
        step = model.step
        model.step = lambda *arguments: (rank and signal.raise_signal(signal.SIGTERM), step(*arguments))[1]
        return evaluate(trainer, model, mode)
    Trainer.evaluate = signalled
    np.savez(f"{rank}.npz", samples=np.arange(400.0).reshape(100, 4), labels=np.arange(100) % 2)
    world().split(2)
    sys.exit(main("train 0.npz --test 1.npz --trainers 2 --epochs 1 --run-dir run".split()))
    """
    done = run(2, program, tmp_path, engine=engine, timeout=100)
    assert done.returncode == 75, done.stderr
    assert "Stopped by SIGTERM while evaluating" in done.stderr and "Traceback" not in done.stderr
