"""What a process and its descendants have used."""

import re
from contextlib import suppress
from pathlib import Path

import psutil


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


def _bytes(pid: int, file: str, keys: str) -> int:
    text = Path(f"/proc/{pid}/{file}").read_text()
    return 1024 * sum(map(int, re.findall(rf"^(?:{keys}):\s+(\d+) kB", text, re.MULTILINE)))
