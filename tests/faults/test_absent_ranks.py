"""A rank dies, freezes or leaves in training. The ways in which a job ends are in store/test_endings.py."""

import logging
import os
import re
import signal
import threading
import time
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from unittest.mock import patch

import pytest
import torch
from torch import distributed

from headrace.pipeline import _stalls
from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.store._internal import group_of
from headrace.store._ranks._roll_call import TimeOuts
from headrace.trainer import Checkpoint, Tournament, Trainer
from headrace.trainer._team import _carriers
from support import stuck
from support.ranks import run
from support.scenarios import check_scenarios, meet
from support.training import at, make_model, make_trainer, points

DYING = """
import os, signal
from support.stuck import shared_memory_of
from support.training import at, make_model, make_trainer
Path(f"segments-{rank}").write_text("\\n".join(shared_memory_of([os.getpid()])))
dying = at("on_batch_end", lambda _: rank == 1 and eval(sys.argv[1]), step=2)
make_trainer("run", dying).train(make_model(plain=True), epochs=9)
"""


@pytest.mark.parametrize(
    ("death", "news"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "BAD TERMINATION"),
        ("sys.exit(3)", "rank 1 has ended, so rank 0 would wait for ever while"),
    ],
)
def test_a_rank_that_dies_or_exits_ends_the_training(tmp_path, death, news):
    done = run(2, DYING, tmp_path, death, timeout=100)
    assert done.returncode != 0
    assert (done.stdout + done.stderr).count(news) == 1, done.stdout + done.stderr
    stuck.assert_nothing_is_left(tmp_path, (tmp_path / "segments-1").read_text().splitlines())


@contextmanager
def naming(folder, pattern, **time_outs):
    """Gives a function that returns once some rank has logged `pattern`."""
    named = folder.with_suffix(".named")

    class Listener(BufferingHandler):
        def emit(self, record):
            super().emit(record)
            if re.search(pattern, record.getMessage()):
                named.touch()

    def until_named():
        deadline = time.monotonic() + 60
        while not named.exists():
            assert time.monotonic() < deadline, f"no rank has logged {pattern!r}"
            time.sleep(0.01)

    logging.getLogger("headrace").addHandler(listener := Listener(10**6))
    world().gather(None)
    with patch.object(group_of(world()).job.ending.roll_call, "time_outs", TimeOuts(warn=0.3, **time_outs)):
        yield until_named
    meet()
    logging.getLogger("headrace").removeHandler(listener)
    assert named.exists()


def on_rank_1(action, hook="on_batch_begin", step=2):
    return at(hook, lambda _: world().rank == 1 and action(), step=step, mode="train")


def an_endless_step(folder):
    late = meet(os.getpid())[1]
    news = rf"while summing gradients\. Rank 1 has not come: it is at work as process {late} on "
    with naming(folder, news) as until_named:
        make_trainer(None, on_rank_1(until_named)).train(make_model(plain=True), epochs=1)


def an_endless_step_under_gloo(folder):
    with naming(folder, r"while in torch\.distributed\. Rank 1 has not come") as until_named:
        with patch.dict(_carriers._BACKENDS, cpu="gloo"):
            make_trainer(None, on_rank_1(until_named)).train(make_model(plain=True), epochs=1)
        assert distributed.is_initialized()


def a_wait_inside_torch(folder):
    """In an operation that the trainer did not start, as a sharded model has."""
    with naming(folder, r"while in torch\.distributed\. Rank 1 has not come") as until_named:
        summing = at("on_batch_begin", lambda _: distributed.all_reduce(torch.ones(1)), step=2)
        make_trainer(None, on_rank_1(until_named), summing).train(make_model(plain=True), epochs=1)


def a_stuck_reader(folder):
    with naming(folder, "Rank 1 has not come: it is at work") as until_named:

        class Stuck(stuck.Points):
            def __getitem__(self, index):
                if index == 41:
                    until_named()
                return super().__getitem__(index)

        make_trainer(train=stuck.ordered(Stuck())).train(make_model(plain=True), epochs=1)


def a_stuck_disk(folder):
    with naming(folder, r"while .*checkpoint.*Rank 1 has not come") as until_named:
        sync = os.fsync

        def slow_sync(*arguments):
            if world().rank == 1:
                until_named()
            sync(*arguments)

        with patch.object(os, "fsync", slow_sync):
            make_trainer(folder, Checkpoint(steps=1)).train(make_model(plain=True), batches=2)


def a_stuck_trainer(folder):
    ranks = world().split(world().size)
    with naming(folder, r"while waiting for the other trainers\. Rank 1 has not come") as until_named:
        loaders = {mode: Loader(points(16), 4, ranks=ranks) for mode in ("train", "tournament")}
        callbacks = [Tournament(steps=3), on_rank_1(until_named)]

        Trainer(loaders, callbacks=callbacks, progress=False).train(make_model(plain=True), epochs=1)


def freezing(until_named):
    """Stop rank 1, from rank 0, and wake it once it has been named."""
    frozen = meet(os.getpid())[1]
    if world().rank == 0:
        os.kill(frozen, signal.SIGSTOP)
        threading.Thread(target=lambda: (until_named(), os.kill(frozen, signal.SIGCONT))).start()


def a_frozen_rank(folder):
    with naming(folder, "Rank 1 does not answer", answer=0.5) as until_named:
        freezing(until_named)
        make_trainer().train(make_model(plain=True), epochs=1)


def a_frozen_owner(folder):
    loader = Loader(stuck.Points(), 8, store=DataStore())
    with (
        naming(folder, "'exchange' has stalled .*samples .*rank 1 has not answered") as until_named,
        patch.object(_stalls, "STALL_SECONDS", 0.3),
    ):
        freezing(until_named)
        assert len(list(loader)) == 8


def test_a_rank_that_keeps_the_others_waiting_is_named_and_the_job_goes_on(tmp_path, long, engine):
    scenarios = (an_endless_step, an_endless_step_under_gloo, a_wait_inside_torch, a_stuck_reader)
    scenarios += (a_stuck_disk, a_stuck_trainer, a_frozen_rank, a_frozen_owner)
    check_scenarios(ranks := 4 if long else 2, tmp_path, *scenarios, engine=engine)
    print(f"{len(scenarios)} kinds of absence named, on {ranks} ranks")


def test_a_rank_that_leaves_the_loop_alone_ends_a_wait_in_gloo(tmp_path, engine):
    program = """
    from headrace.trainer._team import _carriers
    from support.training import at, make_model, make_trainer
    _carriers._BACKENDS["cpu"] = "gloo"
    failing = at("on_batch_begin", lambda _: 1 / (1 - rank), step=2)
    try:
        make_trainer(None, failing).train(make_model(plain=True), epochs=1)
    except ZeroDivisionError:
        pass
    """
    done = run(2, program, tmp_path, engine=engine, timeout=100)
    assert done.returncode == 1
    assert "while in torch.distributed. Rank 1 has ended without taking part" in done.stderr


def test_a_rank_goes_on_alone_though_it_has_done_more_in_torchs_group(tmp_path):
    program = """
    import time, torch
    from torch import distributed
    from headrace.store._ranks._roll_call import TimeOuts
    from headrace.trainer._team import _carriers
    from support.training import make_model, make_trainer
    _carriers._BACKENDS["cpu"] = "gloo"
    make_trainer().train(make_model(plain=True), epochs=1)
    if rank != 1:
        group_of(world()).job.ending.roll_call.time_outs = TimeOuts(answer=0.1)
        (distributed.recv if rank else distributed.send)(torch.ones(1), 2 - rank)
        time.sleep(1)
    """
    done = run(3, program, tmp_path, timeout=100)
    assert done.returncode == 0, done.stderr
