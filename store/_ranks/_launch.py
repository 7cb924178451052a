"""Noticing a launcher, starting MPI, and aborting it. One process alone loads no MPI library."""

import logging
import os
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from torch import distributed

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_log = logging.getLogger("headrace.ranks")

#: Where launchers put the number of ranks: MPICH and its relatives, Open MPI, MVAPICH, Cray's PALS and srun.
_SIZES = (
    "PMI_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
#: Launchers that speak only PMIx, or PMI over a port, give a rank but no size.
_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID")
#: A rank's subprocesses inherit the launcher's variables, and would die if they too started MPI.
_CLAIMED_BY = "HEADRACE_RANK_PROCESS"
_TORCHRUN = "TORCHELASTIC_RUN_ID"


def torch_place() -> tuple[int, int, int, int] | None:
    """This process's rank, the size, and both again for its host, if it is one of torch.distributed's."""
    if distributed.is_available() and distributed.is_initialized():
        rank, size = distributed.get_rank(), distributed.get_world_size()
    elif _TORCHRUN in os.environ:  # a loader may be made before the process group
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        return None
    on_host = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return (rank, size, *on_host) if size > 1 else None


def start_mpi() -> "Intracomm | None":
    """The communicator of all ranks, or None if this process is alone."""
    # Under `srun torchrun`, Slurm's variables describe the hosts and not the ranks.
    if _TORCHRUN in os.environ or os.environ.get("HEADRACE_MPI") == "0":
        return None
    sizes = [int(os.environ[name]) for name in _SIZES if os.environ.get(name, "").isdigit()]
    launched = (sizes and sizes[0] > 1) or (not sizes and any(name in os.environ for name in _RANKS))
    if not (launched or "PALS_RANKID" in os.environ or "mpi4py.MPI" in sys.modules):
        return None
    if os.environ.setdefault(_CLAIMED_BY, str(os.getpid())) != str(os.getpid()):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "this process was started as one of several ranks, but no MPI library could be loaded. On a "
            "cluster, load its MPI module; elsewhere, install Headrace with its 'mpich' extra."
        ) from error
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    if MPI.COMM_WORLD.size == 1:
        del os.environ[_CLAIMED_BY]
        if sizes and sizes[0] > 1:
            raise RuntimeError(
                f"the launcher started {sizes[0]} ranks, but {MPI.get_vendor()[0]} sees only this one, so "
                "each would train alone. Use the mpiexec that belongs to that library, or give srun the "
                "--mpi option that it needs. To do without MPI, set HEADRACE_MPI=0."
            )
        return None
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RuntimeError(
            "MPI was started without MPI_THREAD_MULTIPLE, which exchanging samples while training needs. "
            "Use a library that has it, and leave mpi4py.rc.thread_level at 'multiple'."
        )
    return MPI.COMM_WORLD


def abort_job(status: int, reason: str | None = None) -> NoReturn:
    """End every rank now. Any thread may call this."""
    from mpi4py import MPI

    if reason is not None:
        _log.error("%s", reason)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    # The launcher drops output that it has not forwarded when the abort reaches it.
    time.sleep(0.3)
    with suppress(Exception):
        # The reason has been given, and the library would add a line of its own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        MPI.COMM_WORLD.Abort(status)
    os._exit(status)  # Abort can return
