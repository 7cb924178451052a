"""What a launcher's environment variables say about this process."""

import os
import re
import zlib
from typing import NamedTuple

#: Where MPI's launchers put the number of ranks: MPICH and its relatives, Open MPI, MVAPICH and Cray's PALS.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PALS_LOCAL_SIZE")
#: Launchers that speak only PMIx, or PMI over a port, give a rank but no size.
_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID")
#: A rank's subprocesses inherit the launcher's variables, and must not take its place.
_CLAIMED_BY = "HEADRACE_RANK_PROCESS"
_TORCHRUN = "TORCHELASTIC_RUN_ID"


class Place(NamedTuple):
    """This process's place in a job, and where the ranks can meet without MPI."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str
    port: int
    #: Whether rank 0 must serve the store there, and whether only this machine need reach it.
    unserved: bool
    nearby: bool = False


def claim(launcher: str) -> bool:
    """Whether that launcher's variables are meant for this process. A rank of one may start another."""
    return os.environ.setdefault(f"{_CLAIMED_BY}_{launcher}", str(os.getpid())) == str(os.getpid())


def torchrun_place() -> Place | None:
    if _TORCHRUN not in os.environ:
        return None
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    on_host = _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE")
    unserved = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Place(rank, size, *on_host, os.environ["MASTER_ADDR"], _number("MASTER_PORT"), unserved)


def srun_place() -> Place | None:
    """None unless `srun` itself has started this process, as against an `mpiexec` within a job step."""
    size, env = _number("SLURM_STEP_NUM_TASKS"), os.environ
    if not size or "OMPI_COMM_WORLD_SIZE" in env or _number("PMI_SIZE") not in (0, size):
        return None
    # These look like "2(x3),1" and "node[01-04,07],login".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    first = re.sub(r"\[([^],-]+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    step = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    port = _number("MASTER_PORT") or 20000 + zlib.crc32(step.encode()) % 10000
    nearby = len(tasks) == 1 and "MASTER_PORT" not in env
    host = "127.0.0.1" if nearby else env.get("MASTER_ADDR", first)
    on_host = _number("SLURM_LOCALID"), tasks[_number("SLURM_NODEID")]
    return Place(_number("SLURM_PROCID"), size, *on_host, host, port, True, nearby)


def mpi_size() -> int | None:
    """How many ranks an MPI launcher has started. 0 means none, and None that it does not say.

    An outer launcher's variables are inherited, such as those of an interactive `srun -n1`.
    """
    size = max(map(_number, _SIZES))
    unsaid = "PALS_RANKID" in os.environ or (not size and any(name in os.environ for name in _RANKS))
    return None if size <= 1 and unsaid else size


def _number(name: str) -> int:
    return int(text) if (text := os.environ.get(name, "")).isdigit() else 0
