"""What a process and its descendants have used."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

#: Seconds, CPU seconds, and the rise in the resident set.
Figures = tuple[float, float, int]


def _family(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """Since they started, with those of descendants that have ended."""
    total = 0.0
    for process in _family(pid):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def memory(pid: int) -> int:
    """The bytes of summed PSS that they would have alone on the machine; 0 if one has just ended.

    PSS itself shares the libraries' pages with other contenders, which favours those with few processes.
    So those pages count once, by the process that has the most.
    """
    try:
        family = [process.pid for process in _family(pid)]
        own = sum(_bytes(each, "smaps_rollup", "Pss_Anon|Pss_Shmem") for each in family)
        return own + max(_bytes(each, "status", "RssFile") for each in family)
    except (psutil.NoSuchProcess, OSError):
        return 0


@contextmanager
def measured(figures: list[Figures]) -> Iterator[None]:
    """Add what this process uses in the block."""
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before, wall, cpu = _bytes(os.getpid(), "status", "VmRSS"), time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    figures.append((wall, cpu, _bytes(os.getpid(), "status", "VmHWM") - before))


def _bytes(pid: int, file: str, keys: str) -> int:
    text = Path(f"/proc/{pid}/{file}").read_text()
    return 1024 * sum(map(int, re.findall(rf"^(?:{keys}):\s+(\d+) kB", text, re.MULTILINE)))
