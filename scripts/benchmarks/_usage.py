"""What a process and its descendants have used."""

from contextlib import suppress
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    #: Seconds since they started, those of descendants that have ended included.
    cpu: float
    #: Bytes now. A page that n processes share counts for 1/n in each (PSS).
    memory: int


def usage(pid: int | None = None) -> Usage:
    root = psutil.Process(pid)
    cpu, memory = 0.0, 0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            cpu += times.user + times.system + times.children_user + times.children_system
            memory += process.memory_full_info().pss
    return Usage(cpu, memory)
