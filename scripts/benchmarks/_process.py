"""One contender in a process group of its own, which is stopped between its turns.

A stopped group uses no CPU, so its workers can neither disturb another contender nor prefetch off the clock.
Turns are shorter than an epoch, so that neighbouring turns meet the same noise.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Self

from ._usage import cpu_seconds, memory
from ._workload import Facts, Setting, Source, load


class Process:
    """Entering it starts the contender and runs the warm-up epoch."""

    facts: Facts

    def __init__(
        self, workload: str, contender: str, setting: Setting, source: Source, seconds: float
    ) -> None:
        self.contender, self.setting = contender, setting
        self._job = json.dumps([workload, contender, setting, asdict(source), seconds])
        self._samples = 0

    def __enter__(self) -> Self:
        command = [sys.executable, "-m", __name__, self._job]
        self._child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, process_group=0
        )
        try:
            self.facts = self._answer()
            self._first = self._last = cpu_seconds(self._child.pid)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def turn(self) -> float:
        """Samples per second, from where the last turn ended."""
        os.killpg(self._child.pid, signal.SIGCONT)
        samples, seconds = self._answer()
        self._samples += samples
        self._last = cpu_seconds(self._child.pid)
        return float(samples / seconds)

    def peak_memory(self, turns: int = 3) -> int:
        """The most bytes that it holds during further turns. They are not timed, since looking is slow."""
        peak = 0
        for _ in range(turns):
            os.killpg(self._child.pid, signal.SIGCONT)
            while True:
                peak = max(peak, memory(self._child.pid))
                if os.waitid(os.P_PID, self._child.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    break
            self._answer()
        return peak

    @property
    def cpu(self) -> float:
        """The CPU seconds per sample in its turns."""
        return (self._last - self._first) / self._samples

    def close(self) -> None:
        if self._child.returncode is None:
            with self._child, suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def _answer(self) -> Any:
        assert self._child.stdout is not None
        _, status = os.waitpid(self._child.pid, os.WUNTRACED)
        if not os.WIFSTOPPED(status):
            raise ChildProcessError(f"{self.contender} failed with the error above")
        return json.loads(self._child.stdout.readline())


def _serve(workload: str, name: str, setting: Setting, source: dict[str, Any], seconds: float) -> None:
    # Standard output carries the answers, so what the contender prints goes to standard error.
    answers = os.dup(1)
    os.dup2(2, 1)

    def answer(value: object) -> None:
        os.write(answers, f"{json.dumps(value)}\n".encode())
        os.killpg(os.getpid(), signal.SIGSTOP)

    # Python 3.14's default would slow the start of the peers' workers.
    multiprocessing.set_start_method("fork", force=True)
    loaded = load(workload)
    contender = next(contender for contender in loaded.contenders if contender.name == name)
    epoch = contender.prepare(Source(**source), **setting)
    facts = epoch(lambda size: None, inspect=True)
    answer(facts)
    samples, start = 0, time.perf_counter()

    def tick(size: int) -> None:
        nonlocal samples, start
        samples += size
        if time.perf_counter() - start >= seconds:
            loaded.settle()
            answer([samples, time.perf_counter() - start])
            samples, start = 0, time.perf_counter()

    while (count := epoch(tick, inspect=False)["samples"]) == facts["samples"]:
        pass
    raise RuntimeError(f"{name} gave {count} samples in an epoch, and {facts['samples']} in its first")


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
