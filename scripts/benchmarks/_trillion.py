"""Opening a trillion tokens in sparse files, and getting the batch of a step far into an epoch.

Each round is a new process. It first loads from a tiny file, so that all imports are off the clock.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from headrace.stages import Loader, tokens

from ._results import markdown, number, outcome
from ._usage import Figures, measured
from ._workload import Source

_TOKENS, _FILES, _LENGTH, _BATCH = 10**12, 100, 2048, 32
_MOST_ROUNDS, _MOST_SECONDS, _MOST_BYTES = 5, 1, 100e6


def measure(source: Source, rounds: int, seconds: float) -> list[str]:
    Path(source.scratch, "tiny").write_bytes(bytes(4 * _LENGTH))
    for part in range(_FILES):
        with Path(source.scratch, f"{part}.bin").open("wb") as file:
            file.truncate(2 * _TOKENS // _FILES)
    turns = []
    for seed in range(min(rounds, _MOST_ROUNDS)):
        command = [sys.executable, "-m", __name__, source.scratch, str(seed)]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
        if child.returncode:
            raise ChildProcessError("Headrace failed with the error above")
        turns.append(json.loads(child.stdout))
    rows = [["Work", "Seconds", "Target", "CPU s", "Peak MB", "Target"]]
    names = ("tokens() and Loader()", "seek() to a random step, and its batch")
    for name, (wall, cpu, peak) in zip(names, np.max(turns, axis=0), strict=True):
        quick = outcome(f"{_MOST_SECONDS}", wall < _MOST_SECONDS)
        small = outcome(number(_MOST_BYTES / 1e6), peak < _MOST_BYTES)
        rows.append([name, number(wall), quick, number(cpu), number(peak / 1e6), small])
    title = (
        f"A trillion tokens in {_FILES} sparse files, in rows of {_LENGTH:,} and batches of {_BATCH} "
        f"(the worst of {len(turns)} rounds; memory is the rise in the resident set)"
    )
    return [title, markdown(rows)]


def _turn(folder: str, seed: str) -> None:
    with Loader(tokens(Path(folder, "tiny"), _LENGTH, dtype="uint16"), _BATCH) as loader:
        next(iter(loader))
    figures: list[Figures] = []
    with measured(figures):
        loader = Loader(tokens(folder, _LENGTH, dtype="uint16"), _BATCH)
    step = int(np.random.default_rng(int(seed)).integers(len(loader) - 1))
    with loader, measured(figures):
        loader.seek(0, step)
        batch = next(iter(loader))
    if batch.step != step or batch["samples"].shape != (_BATCH, _LENGTH):
        raise ValueError(f"the loader gave step {batch.step} for {step}, of shape {batch['samples'].shape}")
    print(json.dumps(figures))


if __name__ == "__main__":
    _turn(*sys.argv[1:])
