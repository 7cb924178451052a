"""Two jobs on one run folder."""

import ctypes
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from headrace.stages import Loader
from headrace.store import world
from headrace.trainer import Trainer
from support.scenarios import check_scenarios, contents, launch_scenarios, meet, on_leader
from support.training import at, make_model, make_trainer, points, read_log


def train(run, trainers, *callbacks):
    ranks = world().split(trainers) if trainers > 1 else world()
    loaders = {"train": Loader(points(21), 8, ranks=ranks)}
    Trainer(loaders, run_dir=run, callbacks=callbacks, progress=False).train(make_model(), epochs=1)


def hold(context):
    """Before the first checkpoint or line of metrics, until the test hangs up."""
    with socket.create_connection(("127.0.0.1", int(Path("port").read_text()))) as test:
        test.recv(1)


def first_job(folder):
    train("run", 1, at("on_backward_end", hold, step=0))


def first_job_split(folder):
    train("run", 2, at("on_backward_end", hold, step=0))
    meet()
    train("run", 2)


def second_job(folder):
    for call in (lambda: train("run", 1), lambda: make_trainer("run").evaluate(make_model())):
        with pytest.raises(RuntimeError, match="is in use by another trainer"):
            call()


def second_job_split(folder):
    train("run", 2)


@pytest.mark.parametrize(("ranks", "first"), [(1, first_job), (2, first_job_split)])
def test_the_second_is_refused_however_either_is_split_and_changes_nothing(tmp_path, ranks, first):
    run = tmp_path / "run"
    with ThreadPoolExecutor() as threads, socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(300)
        (tmp_path / "port").write_text(str(server.getsockname()[1]))
        job = threads.submit(check_scenarios, ranks, tmp_path, first)
        held = [server.accept()[0] for _ in range(ranks)]
        try:
            before = contents(run, "**/*")
            check_scenarios(3 - ranks, tmp_path, second_job)
            split = launch_scenarios(2, tmp_path, second_job_split)
            assert split.returncode == 1
            assert "is in use by another trainer" in split.stderr
            assert contents(run, "**/*") == before
        finally:
            for each in held:
                each.close()
        job.result()
    assert [len(read_log(log.parent)) for log in run.glob("**/metrics.jsonl")] == [1] * ranks


def killed_with_children(folder):
    def leave_children():
        for output in (1, 2):  # or the test would wait for the children
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        # Python's hooks run after the first kind of fork. After the second, Python may hang at once.
        for fork in (os.fork, ctypes.PyDLL(None).fork):
            if not (child := fork()):
                signal.pause()
            os.setpgid(child, child)
            Path(f"child-{child}").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    train("run", 1, at("on_backward_end", lambda context: on_leader(leave_children), step=1))


def test_a_killed_jobs_surviving_children_block_nobody(tmp_path):
    try:
        assert launch_scenarios(1, tmp_path, killed_with_children).returncode == -signal.SIGKILL
        children = [psutil.Process(int(x.name.removeprefix("child-"))) for x in tmp_path.glob("child-*")]
        assert [child.status() != psutil.STATUS_ZOMBIE for child in children] == [True, True]

        def rival(context):
            with pytest.raises(RuntimeError, match="is in use"):
                train(tmp_path / "run", 1)

        train(tmp_path / "run", 1, at("on_backward_end", rival, step=1))
        assert len(read_log(tmp_path / "run")) == 1
    finally:
        for path in tmp_path.glob("child-*"):
            os.kill(int(path.name.removeprefix("child-")), signal.SIGKILL)
