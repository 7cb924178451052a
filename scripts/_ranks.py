"""The command under `mpiexec`: one rank speaks and makes folders, and a mistake is printed once.

It talks over mpi4py's `COMM_WORLD`, as any script may: the library's own communicators are private.
"""

import atexit
import io
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TypeVar

T = TypeVar("T")

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
#: How long a rank that has met a mistake waits for the others to meet it too.
_SECONDS_TO_FOLLOW = 3.0
_MISTAKE, _PRINTED = 1, 2


def leads() -> bool:
    return _place()[0] == 0


def by_first_rank(action: Callable[[], T]) -> T:
    """Run `action` on rank 0. All ranks return its result, or raise its refusal."""
    rank, size = _place()
    if size == 1:
        return action()
    try:
        own = action() if rank == 0 else None
    except (OSError, ValueError) as error:
        from_rank(0, error)
        raise
    outcome: T | Exception = from_rank(0, own)  # type: ignore[assignment]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def from_rank(rank: int, value: T) -> T:
    """That rank's value. There must be several ranks, which all call this."""
    from mpi4py.MPI import COMM_WORLD

    _poll(COMM_WORLD.Ibarrier().Test)  # inside MPI, a rank would burn a core and be deaf to Ctrl-C
    result: T = COMM_WORLD.bcast(value, root=rank)
    return result


@contextmanager
def stopping_together() -> Iterator[None]:
    """If a signal ends this block on any rank, all ranks exit, at the latest when they reach its end."""
    import numpy as np
    from mpi4py import MPI

    status = np.zeros(1, np.int32)
    try:
        yield
    except SystemExit as stop:
        status[0] = stop.code if isinstance(stop.code, int) else 1
        # Waiting comes after the exit, which is what tells the trainers that are still at work.
        atexit.register(MPI.COMM_WORLD.Iallreduce(MPI.IN_PLACE, status, MPI.MAX).Wait)
        raise
    _poll(MPI.COMM_WORLD.Iallreduce(MPI.IN_PLACE, status, MPI.MAX).Test)
    if status[0]:
        sys.exit(int(status[0]))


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
    if not among_ranks():
        print(message, file=sys.stderr)
        return status
    from mpi4py.MPI import COMM_WORLD

    rank, size = _place()
    # Of several ranks that have failed, a low one ends the job before the rest speak.
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW + 0.5 * min(rank, 4)

    def receive(source: int, tag: int) -> Any:
        if not _poll(lambda: COMM_WORLD.iprobe(source, tag), deadline):
            print(f"{message} (on rank {rank})", file=sys.stderr, flush=True)
            time.sleep(0.3)  # the launcher drops output that it has not forwarded when the abort reaches it
            COMM_WORLD.Abort(status)
            os._exit(status)  # Abort can return
        return COMM_WORLD.recv(source=source, tag=tag)

    # No collective will do, since the ranks that go on may have begun another.
    if rank:
        sending = COMM_WORLD.isend(message, 0, _MISTAKE)
        receive(0, _PRINTED)
        sending.wait()
        return status
    messages = [message, *(receive(other, _MISTAKE) for other in range(1, size))]
    print(*dict.fromkeys(messages), sep="\n", file=sys.stderr, flush=True)
    for other in range(1, size):
        COMM_WORLD.send(None, other, _PRINTED)
    return status


def among_ranks() -> bool:
    return "mpi4py.MPI" in sys.modules and _place()[1] > 1


def _poll(done: Callable[[], object], deadline: float = math.inf) -> bool:
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _place() -> tuple[int, int]:
    from headrace.store import world  # here, so that --help does not wait for torch

    return world().rank, world().size
