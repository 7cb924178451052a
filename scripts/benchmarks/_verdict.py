"""The gain that the verdict predicts for planted limits, beside the gain from doing as it says.

It runs in a process of its own, so that the cost of measuring can be traced on threads that start later.
"""

import ast
import re
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import zarr

from headrace.pipeline import Statistics
from headrace.stages import Loader, open_data
from headrace.store import DataStore

from ._contest import markdown
from ._measuring import cost_of_measuring
from ._workload import Source

_BATCH, _WARM_UP, _SECONDS, _TARGET = 32, 2.0, 3.0, 0.25
_ROWS = np.random.default_rng(0).integers(0, 16, (8192, 1024), np.uint8)


class _Remote:
    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.005)
        return _ROWS[index]


class _Tape(_Remote):
    thread_safe = False

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.001)
        return _ROWS[index]


def _in_python(batch: Any) -> Any:
    total = 0
    for number in range(400_000):
        total += number
    return batch


def _in_c(batch: Any) -> Any:
    zlib.compress(_ROWS[:384].data)
    return batch


def _on_a_device(seconds: float) -> Callable[[], object]:
    """A step that, like one on a GPU, takes time and no core."""
    return lambda: time.sleep(seconds)


def _small_operations() -> None:
    values = torch.ones(64, 64)
    for _ in range(600):
        values = (values @ values).tanh()


class _Plant(NamedTuple):
    title: str
    reader: Any
    options: dict[str, Any]
    step: Callable[[], object]


def _plants(folder: Path) -> Iterator[_Plant]:
    zarr.create_array(str(folder / "rows.zarr"), data=_ROWS, chunks=(256, 1024))
    chunked = open_data(folder / "rows.zarr")
    yield _Plant("Too few reads", _Remote(), {"workers": {"read": 2}}, _on_a_device(0.02))
    yield _Plant("A serial reader", _Tape(), {}, _on_a_device(0.01))
    yield _Plant("Chunks decoded again", chunked, {"store": None}, _on_a_device(0.004))
    one_thread = {"transforms": [_in_c], "workers": {"transform": 1}}
    yield _Plant("Too few transforms", _ROWS, one_thread, _on_a_device(0.002))
    yield _Plant("The GIL starves the loop", _ROWS, {"transforms": [_in_python]}, _on_a_device(0.002))
    yield _Plant("The GIL slows the loop", _ROWS, {"transforms": [_in_python]}, _small_operations)


def _advised(advice: str) -> dict[str, Any]:
    """The setting that the sentence tells the user to pass."""
    if "pass store=DataStore()" in advice:
        return {"store": DataStore()}
    found = re.search(r"pass (workers|processes)=(\{.*\}|\d+)", advice)
    return {found[1]: ast.literal_eval(found[2])} if found else {}


def _run(plant: _Plant, changes: dict[str, Any]) -> tuple[float, Statistics]:
    """The batches per second once it has settled, and the statistics of that time."""
    with Loader(plant.reader, _BATCH, **plant.options | changes) as loader:
        batches = (batch for _ in range(sys.maxsize) for batch in loader)
        next(batches)

        def speed(seconds: float) -> float:
            started, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < seconds:
                next(batches)
                plant.step()
                count += 1
            return count / elapsed

        speed(_WARM_UP)
        earlier = loader.statistics()
        result = speed(_SECONDS), loader.statistics().since(earlier)
        batches.close()
        return result


def _row(plant: _Plant) -> list[str]:
    before, statistics = _run(plant, {})
    print(f"{plant.title}: {statistics.advice}", file=sys.stderr, flush=True)
    known = [plant.title, statistics.bottleneck]
    if not (changes := _advised(statistics.advice)):
        return [*known, "none", f"{statistics.gain:.2f}", "", "", "missed"]
    real = _run(plant, changes)[0] / before
    error = statistics.gain / real - 1
    ((name, value),) = changes.items()
    setting = f"{name}={'DataStore()' if name == 'store' else value}"
    outcome = f"{_TARGET:.0%}, {'met' if abs(error) <= _TARGET else 'missed'}"
    return [*known, setting, f"{statistics.gain:.2f}", f"{real:.2f}", f"{error:+.0%}", outcome]


def contest(name: str, source: Source, rounds: int, seconds: float) -> str:
    command = [sys.executable, "-m", __name__, source.folder, str(source.samples or 0)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise ChildProcessError(f"{name} failed with the error above")
    return done.stdout.strip()


def _main(data: str, samples: str) -> None:
    torch.set_num_threads(1)
    cost = cost_of_measuring(Source(data, int(samples) or None))
    with tempfile.TemporaryDirectory() as folder:
        rows = [_row(plant) for plant in _plants(Path(folder))]
    heading = ["Planted limit", "Named", "Advice", "Predicted gain", "Real gain", "Error", "Target"]
    print(f"The verdict: predicted and real gain\n\n{markdown([heading, *rows])}\n\n{cost}")


if __name__ == "__main__":
    _main(*sys.argv[1:])
