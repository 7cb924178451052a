"""Open MPI's launcher binds a rank to one core unasked. Loader and compute would have to share it."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from ._host import usable_cores

_OPTIONS = re.compile(r"-bind-to|-map-by|-rankfile|-cpu-set|-cpu-list|_binding_policy|_mapping_policy")


def binding_was_asked_for() -> bool:
    """Only a rank on the launcher's own host sees its command line."""
    with suppress(OSError):
        command = Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace")
        return any(map(_OPTIONS.search, [command, *os.environ]))
    return True


def unbind(taken: frozenset[int]) -> None:
    """Use all the launcher's cores, if this rank has one and the host's ranks have not `taken` them all."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return
    with suppress(OSError):
        own, offered = usable_cores(), os.sched_getaffinity(os.getppid())
        siblings = Path(f"/sys/devices/system/cpu/cpu{min(own)}/topology/thread_siblings").read_text()
        per_core = int(siblings.replace(",", ""), 16).bit_count()
        if len(own) > per_core or offered <= taken:
            return
        for thread in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), offered)
        if "OMP_NUM_THREADS" not in os.environ:  # torch counted the cores when it was imported
            torch.set_num_threads(max(1, len(offered) // per_core))
