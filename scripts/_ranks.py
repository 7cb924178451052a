"""The command on several ranks: one speaks and makes folders, and a mistake is printed once."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from headrace.store import Ranks

T = TypeVar("T")

_RANK_VARIABLES = (
    "PMI_RANK",
    "PMIX_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PALS_RANKID",
    "SLURM_PROCID",
    "ROLE_RANK",
)
#: How long a rank that has met a mistake waits for the first rank to meet it too.
_SECONDS_TO_FOLLOW = 3.0


def leads() -> bool:
    return _world().rank == 0


def by_first_rank(action: Callable[[], T]) -> T:
    """Run `action` on rank 0. All ranks return its result. If it raises, that ends the job."""
    return _world().gather(action() if leads() else None)[0]  # type: ignore[return-value]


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
    """Print the message. On several ranks, one does so for all, and ends the job."""
    if among_ranks():
        if rank := _world().rank:
            time.sleep(_SECONDS_TO_FOLLOW)
        _world().abort(f"{message} (on rank {rank})" if rank else message, status)
    print(message, file=sys.stderr)
    return status


def among_ranks() -> bool:
    return "headrace.store" in sys.modules and _world().size > 1


def _world() -> "Ranks":
    from headrace.store import world  # here, so that --help does not wait for torch

    return world()
