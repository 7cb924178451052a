"""The command under `mpiexec`: one rank speaks and makes folders, and a mistake is printed once."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TypeVar

T = TypeVar("T")

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
#: How long a rank that has met a mistake waits for the others to meet it too.
_SECONDS_TO_FOLLOW = 3.0


def leads() -> bool:
    return _place()[0] == 0


def by_first_rank(action: Callable[[], T]) -> T:
    """Run `action` on rank 0. All ranks return its result, or raise its refusal."""
    rank, size = _place()
    if size == 1:
        return action()
    from mpi4py.MPI import COMM_WORLD

    try:
        own = action() if rank == 0 else None
    except (OSError, ValueError) as error:
        COMM_WORLD.bcast(error)
        raise
    outcome: T | Exception = COMM_WORLD.bcast(own)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def from_rank(rank: int, value: T) -> T:
    """That rank's value. There must be several ranks, which all call this."""
    from mpi4py.MPI import COMM_WORLD

    result: T = COMM_WORLD.bcast(value, root=rank)
    return result


@contextmanager
def heard_once() -> Iterator[None]:
    """Silence all ranks but the first, by the launcher's word: starting MPI would make `--help` slow."""
    if all(os.environ.get(name, "0") == "0" for name in _RANK_VARIABLES):
        yield
        return
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except SystemExit:
        time.sleep(1)  # some launchers end the first rank, before it has spoken, when another exits
        raise


def fail_together(message: str, status: int) -> int:
    """Print the message once if all ranks have it. If some go on, print it and end the job."""
    rank, size = _place() if "mpi4py.MPI" in sys.modules else (0, 1)
    if size == 1:
        print(message, file=sys.stderr)
        return status
    from mpi4py.MPI import COMM_WORLD

    everyone = COMM_WORLD.Ibarrier()
    # Of several ranks that have failed, a low one ends the job before the rest speak.
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW + 0.5 * min(rank, 4)
    while not everyone.Test():
        if time.monotonic() > deadline:
            print(f"{message} (on rank {rank})", file=sys.stderr, flush=True)
            time.sleep(0.3)  # the launcher drops output that it has not forwarded yet
            COMM_WORLD.Abort(status)
            os._exit(status)
        time.sleep(0.005)
    if (messages := COMM_WORLD.gather(message)) is not None:
        print(*dict.fromkeys(messages), sep="\n", file=sys.stderr, flush=True)
    return status


def _place() -> tuple[int, int]:
    from headrace.store import world  # here, so that --help does not wait for torch

    return world().rank, world().size
