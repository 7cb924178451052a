"""Real jobs for tests, under mpiexec or torchrun."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from . import warm

MPIEXEC = Path(sys.executable).with_name("mpiexec")

PRELUDE = """
import faulthandler, json, sys
faulthandler.dump_traceback_later(390)  # shows where a job that times out is stuck
from pathlib import Path
import numpy as np
from headrace.store import DataStore, world
from headrace.store._internal import group_of
rank, size = world().rank, world().size
def report(value):
    Path(f"report-{size}-{rank}.json").write_text(json.dumps(value))
"""


#: Two agents of torchrun play two hosts. The job fails if either does.
_TWO_AGENTS = 'PET_NODE_RANK=1 "$@" & PET_NODE_RANK=0 "$@"; first=$?; wait $! && exit $first'


def launcher(ranks, engine="mpi", hosts=1):
    """What comes before a rank's command. One rank needs nothing."""
    if ranks == 1:
        return []
    if engine == "mpi":
        return [MPIEXEC, "-genv", "MPIR_CVAR_NUM_CLIQUES", str(hosts), "-n", str(ranks)]
    torchrun = [*warm.python(), "-m", "torch.distributed.run", f"--nproc-per-node={ranks // hosts}"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun += [f"--nnodes={hosts}", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    agents = ["sh", "-c", _TWO_AGENTS, "sh"] * (hosts == 2)
    # Unless the threads are set, torchrun sets them to 1 and says so.
    threads = f"OMP_NUM_THREADS={os.environ.get('OMP_NUM_THREADS', 1)}"
    return ["env", threads, *agents, *torchrun, "--no-python"]


def kill(job):
    """torchrun's ranks are in process groups of their own."""
    with suppress(psutil.Error):
        for process in [launcher := psutil.Process(job.pid), *launcher.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def launch(ranks, *arguments, cwd, engine="mpi", hosts=1, timeout=400, cold=False):
    """Run Python with `arguments` on that many ranks. One rank runs with no launcher.

    With `cold`, each rank is a fresh interpreter, as it must be to show how a job starts or ends.
    """
    python = [sys.executable] if cold else warm.python()
    command = [*launcher(ranks, engine, hosts), *python, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=cwd, env=warm.environment(), text=True, process_group=0, **pipes
    ) as job:
        try:
            output, errors = job.communicate(timeout=timeout)
        except BaseException as error:
            kill(job)
            error.add_note(
                f"the job's errors so far: {getattr(error, 'stderr', None)!r}".replace(r"\n", "\n")
            )
            raise
    return subprocess.CompletedProcess(command, *_of_the_ranks(job.returncode, output, errors))


def _of_the_ranks(status, output, errors):
    """torchrun exits with 1 after a report of its own, which has the status of the first rank that failed."""
    if status != 1 or not (failed := re.search(r"(?m)^E\d{4} .* failed \(exitcode: -?(\d+)\)", errors)):
        return status, output, errors
    own = re.sub(r"(?m)^W\d{4} .*torch/distributed/elastic.*\n", "", errors[: failed.start()])
    return int(failed[1]), output, own


def run(ranks, program, folder, *arguments, **options):
    """Run `program` after `PRELUDE`, in `folder`."""
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(program))
    return launch(ranks, "job.py", *arguments, cwd=folder, **options)


def reports(ranks, program, folder, *arguments, **options):
    """What each rank of a job that must succeed passed to `report`."""
    done = run(ranks, program, folder, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads((folder / f"report-{ranks}-{rank}.json").read_text()) for rank in range(ranks)]
