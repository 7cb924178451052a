"""Real MPI jobs for tests."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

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


def launch(ranks, *arguments, cwd, hosts=1, timeout=400, cold=False):
    """Run Python with `arguments` on that many ranks. One rank runs with no launcher.

    With `cold`, each rank is a fresh interpreter, as it must be to show how a job starts or ends.
    """
    environment = warm.environment() | {"MPIR_CVAR_NUM_CLIQUES": str(hosts)}
    python = [sys.executable] if cold else warm.python()
    command = [*([MPIEXEC, "-n", str(ranks)] if ranks > 1 else []), *python, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=environment, text=True, process_group=0, **pipes) as job:
        try:
            output, errors = job.communicate(timeout=timeout)
        except BaseException as error:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            error.add_note(
                f"the job's errors so far: {getattr(error, 'stderr', None)!r}".replace(r"\n", "\n")
            )
            raise
    return subprocess.CompletedProcess(command, job.returncode, output, errors)


def run(ranks, program, folder, *arguments, **options):
    """Run `program` after `PRELUDE`, in `folder`."""
    (folder / "job.py").write_text(PRELUDE + textwrap.dedent(program))
    return launch(ranks, "job.py", *arguments, cwd=folder, **options)


def reports(ranks, program, folder, *arguments, **options):
    """What each rank of a job that must succeed passed to `report`."""
    done = run(ranks, program, folder, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads((folder / f"report-{ranks}-{rank}.json").read_text()) for rank in range(ranks)]
