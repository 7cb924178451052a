"""Whole jobs over large data, each in a new process, which may be another Python's with only NumPy.

A contender is a generator in a module of its own, whose imports are off the clock. It takes the data, its
path, an empty folder and its setting, and yields an iterable of batches for each epoch.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._large import Data
from ._workload import Setting, Source

MOST_ROUNDS = 3
_DROP_EVERY = 0.2

#: Indices, samples and labels.
Epoch: TypeAlias = Iterable[tuple[Any, Any, Any]]
Epochs: TypeAlias = Iterator[Epoch]


class Job(NamedTuple):
    #: As `module.function`.
    contender: str
    data: Data
    path: Path
    setting: Setting = {}  # noqa: RUF012
    epochs: int = 1
    python: str = sys.executable


class Outcome(NamedTuple):
    #: Of each epoch. The first has the opening of the data, and any conversion.
    seconds: list[float]
    #: Of all its epochs, without those of worker processes.
    cpu: float
    #: The bytes that each epoch asked of files that have a name, as the kernel counted them.
    read: list[int]
    #: The bytes that came from the disk, and not from the page cache.
    from_disk: int
    #: The peak rise in the resident set, which includes the pages of mapped files.
    memory: int
    #: The indices of the first epoch, as they came.
    order: NDArray[np.int32]


def run(job: Job, source: Source) -> Outcome:
    _settle(job.path)
    with tempfile.TemporaryDirectory(dir=source.scratch) as folder:
        arguments = json.dumps([job.contender, job.data, str(job.path), folder, job.setting, job.epochs])
        # Under this name, the package needs nothing of Headrace to be installed.
        command = [job.python, "-m", f"benchmarks.{Path(__file__).stem}", arguments]
        quiet = {**os.environ, "TQDM_DISABLE": "1"}
        with subprocess.Popen(
            command, cwd=Path(__file__).parents[1], env=quiet, stdin=subprocess.DEVNULL, stdout=2
        ) as child:
            while source.uncached and child.poll() is None:
                _drop_pages(source.scratch, child.pid)
                time.sleep(_DROP_EVERY)
        if child.returncode:
            raise ChildProcessError(f"{job.contender} failed with the error above")
        orders = [
            check_epoch(job, np.fromfile(Path(folder, f"epoch-{epoch}"), np.int32).reshape(-1, 3))
            for epoch in range(job.epochs)
        ]
        return Outcome(
            **json.loads(Path(folder, "figures").read_text()),
            order=orders[0] if orders else np.empty(0, np.int32),
        )


def take_turns(jobs: Sequence[Job], source: Source, rounds: int) -> list[list[Outcome]]:
    outcomes: list[list[Outcome]] = [[] for _ in jobs]
    for number in range(rounds):
        for job, own in list(zip(jobs, outcomes, strict=True))[:: -1 if number % 2 else 1]:
            own.append(run(job, source))
    return outcomes


def check_epoch(job: Job, given: NDArray[np.int32]) -> NDArray[np.int32]:
    """`given` has each row's index, first value and label. Returns the indices."""
    indices, values, labels = given.T
    if not np.array_equal(np.sort(indices), np.arange(job.data.rows)):
        raise ValueError(f"{job.contender} did not give every row once in an epoch")
    if np.any(values != indices % job.data.distinct) or np.any(labels != job.data.labels(indices)):
        raise ValueError(f"{job.contender} gave other rows than its indices name")
    return np.array(indices)


def conditions(source: Source, rounds: int) -> str:
    pages = (
        f"leave the page cache every {_DROP_EVERY:g} s, unless mapped" if source.uncached else "stay cached"
    )
    return f"(rounds: {rounds}; files' pages {pages}; memory is the rise in the resident set)"


def _files(path: Path) -> list[Path]:
    """Unlike `rglob`, this passes over a folder that has just gone."""
    return [path, *(Path(folder, name) for folder, _, names in os.walk(path) for name in names)]


def _settle(path: Path) -> None:
    """Have the data both on the disk and in the page cache, whatever ran before."""
    for file in filter(Path.is_file, _files(path)):
        with file.open("rb") as opened:
            os.fsync(opened)
            while opened.read(2**20):
                pass


def _drop_pages(scratch: str, pid: int) -> None:
    """Also those of the process's files that have no name. Pages not yet written go the next time."""
    nameless = []
    for file in _files(Path(f"/proc/{pid}/fd")):
        with suppress(OSError):
            nameless += [] if file.stat().st_nlink else [file]
    for file in filter(os.path.isfile, _files(Path(scratch)) + nameless):
        with suppress(OSError), file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _own(file: str, key: str) -> int:
    return int(re.findall(rf"^{key}:\s+(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[0])


def _count_named_reads() -> Callable[[], int]:
    """The kernel's count for the process, less what Headrace read from its spill files.

    Mapped pages are in neither. Any other way to read those files would only make the count too high.
    """
    spilled: dict[object, Any] = {}
    if module := sys.modules.get("headrace.store._samples._scattered"):
        read = module.read

        def counted(descriptor: int, reads: NDArray[np.int64], *arguments: Any) -> None:
            spilled[call := object()] = reads[:, -1]  # It counts up while the call lasts.
            read(descriptor, reads, *arguments)
            spilled[call] = spilled[call].sum()

        vars(module)["read"] = counted

    def from_spill() -> int:
        return sum(int(counts.sum()) for counts in list(spilled.values()))

    def count() -> int:
        while True:  # until no read for a coming epoch has ended meanwhile
            before, total = from_spill(), _own("io", "rchar")
            if from_spill() == before:
                return total - before

    return count


def _work(contender: str, fields: list[Any], path: str, folder: str, setting: Setting, epochs: int) -> None:
    module, function = contender.split(".")
    start = getattr(importlib.import_module(f".{module}", __package__), function)
    data, named_reads = Data(*fields), _count_named_reads()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    resident, from_disk = _own("status", "VmRSS"), _own("io", "read_bytes")
    times, reads, cpu = [time.perf_counter()], [named_reads()], time.process_time()
    coming = start(data, path, folder, **setting)
    for number, epoch in enumerate(islice(coming, epochs)):
        with Path(folder, f"epoch-{number}").open("wb") as record:
            for indices, samples, labels in epoch:
                given = np.empty((len(indices), 3), np.int32)
                given[:, 0], given[:, 2] = indices, np.asarray(labels)
                given[:, 1] = np.asarray(samples).reshape(len(given), -1)[:, 0]
                record.write(given.data)
        times.append(time.perf_counter())
        reads.append(named_reads())
    figures = {
        "seconds": np.diff(times).tolist(),
        "cpu": time.process_time() - cpu,
        "read": np.diff(reads).tolist(),
        "from_disk": _own("io", "read_bytes") - from_disk,
        "memory": 1024 * (_own("status", "VmHWM") - resident),
    }
    coming.close()
    Path(folder, "figures").write_text(json.dumps(figures))


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
