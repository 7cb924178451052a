"""Noticing that a launcher started this process, and starting MPI. One process alone loads no MPI library."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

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


def start_mpi() -> "Intracomm | None":
    """The communicator of all ranks, or None if this process is alone."""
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
                "--mpi option that it needs."
            )
        return None
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RuntimeError(
            "MPI was started without MPI_THREAD_MULTIPLE, which exchanging samples while training needs. "
            "Use a library that has it, and leave mpi4py.rc.thread_level at 'multiple'."
        )
    return MPI.COMM_WORLD
