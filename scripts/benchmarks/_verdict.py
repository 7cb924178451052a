"""The gain that the verdict predicts for planted limits, beside the gain from doing as it says."""

import ast
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import zarr

from headrace.stages import Loader, open_data
from headrace.store import DataStore

from ._measuring import cost_of_measuring
from ._results import markdown, outcome
from ._turns import Step, ratios, run, take_turns
from ._workload import Source

_BATCH, _TARGET = 32, 0.25
_WARM_UP, _JUDGING, _ROUNDS = 1.5, 3.0, 3
_ROWS = np.random.default_rng(0).integers(0, 16, (8192, 1024), np.uint8)


class _Remote:
    thread_safe = True

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> Any:
        time.sleep(0.005)
        return _ROWS[index]


class _Tape:
    def __len__(self) -> int:
        return 1024

    def read(self, indices: Any) -> Any:
        time.sleep(0.001 * len(indices))
        return {"samples": _ROWS[indices]}


def _in_python(batch: Any) -> Any:
    total = 0
    for number in range(400_000):
        total += number
    return batch


def _in_c(batch: Any) -> Any:
    zlib.compress(_ROWS[:384].data)
    return batch


_in_c.thread_safe = True  # type: ignore[attr-defined]


def _on_a_device(seconds: float) -> Step:
    """A step that, like one on a GPU, takes time and no core."""
    return lambda batch: time.sleep(seconds)


def _small_operations(batch: Any) -> None:
    values = torch.ones(64, 64)
    for _ in range(600):
        values = (values @ values).tanh()


class _Plant(NamedTuple):
    title: str
    reader: Any
    options: dict[str, Any]
    step: Step
    #: The seconds of a turn, which must be twice what a new loop takes to settle.
    turn: float = 0.9


def _plants(folder: Path) -> Iterator[_Plant]:
    # With few chunks, the batches that are read together share them all, and reading is no limit.
    zarr.create_array(str(folder / "rows.zarr"), data=np.tile(_ROWS, (24, 1)), chunks=(256, 1024))
    chunked = open_data(folder / "rows.zarr")
    yield _Plant("Too few reads", _Remote(), {"workers": {"read": 2}}, _on_a_device(0.02))
    yield _Plant("A serial reader", _Tape(), {}, _on_a_device(0.01))
    yield _Plant("Chunks decoded again", chunked, {"store": None}, _on_a_device(0.001), turn=2.4)
    one_thread = {"transforms": [_in_c], "workers": {"transform": 1}}
    yield _Plant("Too few transforms", _ROWS, one_thread, _on_a_device(0.002))
    yield _Plant("The GIL starves the loop", _ROWS, {"transforms": [_in_python]}, _on_a_device(0.002))
    yield _Plant("The GIL slows the loop", _ROWS, {"transforms": [_in_python]}, _small_operations, turn=3.6)


def _advised(advice: str) -> dict[str, Any]:
    """The setting that the sentence tells the user to pass."""
    if "pass store=DataStore()" in advice:
        return {"store": DataStore()}
    found = re.search(r"pass (workers|processes)=(\{.*\}|\d+)", advice)
    return {found[1]: ast.literal_eval(found[2])} if found else {}


def _row(plant: _Plant) -> list[str]:
    with Loader(plant.reader, _BATCH, **plant.options) as planted:
        run(planted, plant.step, _WARM_UP)
        earlier = planted.statistics()
        run(planted, plant.step, _JUDGING)
        statistics = planted.statistics().since(earlier)
        print(f"{plant.title}: {statistics.advice}", file=sys.stderr, flush=True)
        known = [plant.title, statistics.bottleneck]
        if not (changes := _advised(statistics.advice)):
            return [*known, "none", f"{statistics.gain:.2f}", "", "", "", "missed"]
        with Loader(plant.reader, _BATCH, **plant.options | changes) as cured:
            run(cured, plant.step, _WARM_UP)
            before, after = take_turns([planted, cured], plant.step, _ROUNDS, plant.turn)
    real, spread = ratios(after, before)
    error = statistics.gain / real - 1
    ((name, value),) = changes.items()
    setting = f"{name}={'DataStore()' if name == 'store' else value}"
    target = outcome(f"{_TARGET:.0%}", abs(error) <= _TARGET)
    return [*known, setting, f"{statistics.gain:.2f}", f"{real:.2f}", spread, f"{error:+.0%}", target]


def measure(source: Source, rounds: int, seconds: float) -> list[str]:
    cost = cost_of_measuring(source)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as folder:
            rows = [_row(plant) for plant in _plants(Path(folder))]
    finally:
        torch.set_num_threads(threads)
    gains = ["Predicted gain", "Real gain", "Middle half", "Error", "Target"]
    table = markdown([["Planted limit", "Named", "Advice", *gains], *rows])
    return [f"The verdict: predicted and real gain ({_ROUNDS} rounds)\n\n{table}", cost]
