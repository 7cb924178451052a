"""Workloads on two MPI ranks. All contenders live in one job, and take their turns in it."""

import importlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from ._workload import Source

#: Each is a file `_NAME.py` whose `measure(source, rounds, seconds)` returns a table.
NAMES = ("exchange", "ddp")


def contest(name: str, source: Source, rounds: int, seconds: float) -> str:
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    job = json.dumps([name, asdict(source), rounds, seconds])
    command = [launcher, "-n", "2", sys.executable, "-m", __name__, job]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise ChildProcessError(f"{name} failed with the error above")
    return done.stdout.strip()


def now() -> float:
    """The time, once both ranks have come this far."""
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


if __name__ == "__main__":
    from headrace.store import world

    workload, folder, *length = json.loads(sys.argv[1])
    result = importlib.import_module(f"._{workload}", __package__).measure(Source(**folder), *length)
    if world().rank == 0:
        print(result)
