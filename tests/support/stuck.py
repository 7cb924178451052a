"""Readers that never return, and jobs over them that tests send signals to."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import torch
import trio
from torch.optim.optimizer import register_optimizer_step_post_hook

from headrace.pipeline._internal import Handoff
from headrace.stages import Loader
from headrace.store import DataStore, world
from headrace.store._internal import preload

from . import warm
from .ranks import MPIEXEC
from .training import make_model, make_trainer

SIZE, STUCK = 64, 41


class Points:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return {"samples": np.float32([index, 1, index % 5, index % 7]) / SIZE, "labels": index % 3}


class OnThread(Points):
    def __getitem__(self, index):
        if index == STUCK:
            Path("stuck").touch()
            threading.Event().wait()
        return super().__getitem__(index)


class SafeOnThread(OnThread):
    thread_safe = True


class InCoroutine(Points):
    async def __getitem__(self, index):
        if index == STUCK:
            Path("stuck").touch()
            await trio.sleep_forever()
        return super().__getitem__(index)


class BlockingTheLoop(OnThread):
    async def __getitem__(self, index):
        return super().__getitem__(index)


def stream():
    yield from map(OnThread().__getitem__, range(SIZE))


def ordered(reader, **options):
    """A stage of its own keeps batches from travelling together, so exactly ten come before the stuck one."""
    return Loader(reader, 4, shuffle=False, stages=[dict], **options)


LOADERS = {
    "sound": lambda: ordered(Points()),
    "thread": lambda: ordered(SafeOnThread()),
    "coroutine": lambda: ordered(InCoroutine()),
    "blocked loop": lambda: ordered(BlockingTheLoop()),
    "process": lambda: ordered(OnThread(), processes=1),
    "stream": lambda: ordered(stream(), same_stream="accept"),
    "store": lambda: ordered(OnThread(), store=DataStore()),
    "skip_bad": lambda: ordered(OnThread(), skip_bad=1),
    "preload": lambda: ordered(OnThread(), store=DataStore("preload")),
    "node": lambda: ordered(OnThread(), store=DataStore("node")),
}


def waits_for_data():
    """Whether the script's thread is in a loader's wait for a batch, or in preloading."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    modules = (Handoff.__module__, preload.__module__)
    return any(frame.f_globals.get("__name__") in modules for frame, _ in stack)


def when_stuck(action):
    """Call `action` on a thread, once this rank's script has stood still for a while behind the reader."""

    def watch():
        still = 0
        while still < 5:
            time.sleep(0.05)
            still = still + 1 if waits_for_data() and Path("stuck").exists() else 0
        action()

    threading.Thread(target=watch, daemon=True).start()


def stand_still():
    Path("ready").touch()
    threading.Event().wait()


def main(use, kind):
    Path(f"pid-{world().rank}").write_text(str(os.getpid()))
    steps = count(1)
    if world().rank == 0:
        Path("steps").write_text("0")
        register_optimizer_step_post_hook(lambda *_: Path("steps").write_text(str(next(steps))))
    when_stuck(Path("ready").touch)
    if use == "command":
        from headrace.scripts import main as command
        from headrace.stages._fetching._fetcher import Fetcher

        by_batch = Fetcher._by_batch

        async def stick_in_training(*arguments):
            if Path("run/status.json").exists() and Path("run/experiment.json").exists():
                Path("stuck").touch()
                await trio.sleep_forever()
            return await by_batch(*arguments)

        Fetcher._by_batch = stick_in_training
        sys.exit(command(["train", "--run-dir", "run", "--epochs", "1000"]))
    loader = LOADERS[kind]()
    if use in ("loop", "slow loop"):
        for _ in loader:
            if use == "slow loop":
                stand_still()
    elif use == "validate":
        make_trainer("run", train=LOADERS["sound"](), validation=loader).train(make_model(), epochs=1)
    else:
        model = make_model(plain=True)  # batch norm refuses the one sample that each of four ranks has
        make_trainer("run", train=loader, accumulate=4 if use == "accumulate" else 1).train(model, epochs=1)


def wait_for(condition, job):
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None, job.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def started(ranks, folder, *arguments):
    """A job that has got to where it stands still, and its ranks' process ids."""
    program = "import sys; from support.stuck import main; main(*sys.argv[1:])"
    command = [*([MPIEXEC, "-n", str(ranks)] if ranks > 1 else []), *warm.python(), "-c", program, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = warm.environment() | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, process_group=0, **pipes) as job:
        try:
            wait_for((folder / "ready").exists, job)
            yield job, [int((folder / f"pid-{rank}").read_text()) for rank in range(ranks)]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def shared_memory_of(pids):
    """The segments that these processes have mapped: paths in /dev/shm, and the ids of SysV ones."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    mapped = {tuple(fields[4:]) for line in lines if len(fields := line.split(maxsplit=5)) == 6}
    files = {name for _, name in mapped if name.startswith("/dev/shm/")}
    return files | {number for number, name in mapped if name.startswith("/SYSV")}


def processes_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            found += [link.parent.name] * (link.readlink() == folder)
    return found


def assert_nothing_is_left(folder, segments):
    def left():
        sysv = [line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
        return processes_in(folder) + list(set(segments) & {*sysv, *map(str, Path("/dev/shm").iterdir())})

    deadline = time.monotonic() + 20  # a process that has been killed takes a moment to go
    while left() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left()
