"""Workloads on two MPI ranks. All contenders live in one job, and take their turns in it."""

import json
import pickle
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from ._results import Comparison
from ._workload import Source, module

_FINDINGS = "findings.pickle"


def contest(name: str, source: Source, rounds: int, seconds: float) -> list[Comparison]:
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    job = json.dumps([name, asdict(source), rounds, seconds])
    command = [launcher, "-n", "2", sys.executable, "-m", __name__, job]
    if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=False).returncode:
        raise ChildProcessError(f"{name} failed with the error above")
    return list(pickle.loads(Path(source.scratch, _FINDINGS).read_bytes()))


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

    workload, fields, *length = json.loads(sys.argv[1])
    findings = module(workload).measure(Source(**fields), *length)
    if world().rank == 0:
        Path(fields["scratch"], _FINDINGS).write_bytes(pickle.dumps(findings))
