"""Opening a CSV file of ten million rows, with four columns of numbers and a label in words.

Each turn is a new process. It first reads a tiny file, so that all imports are off the clock.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ._contest import check_same_work
from ._results import Comparison, Result
from ._usage import Figures, measured
from ._workload import Facts, Source

_ROWS, _ROWS_AT_ONCE, _TINY = 10_000_000, 500_000, 100
_MOST_ROUNDS = 5
_KINDS = ["owl", "emu", "heron", "wren", "swift"]
#: At most twice the peer's time and memory.
_TARGET = 2

#: Reads a file, and gives a function that finds its facts off the clock.
_Reading = Callable[[str], Callable[[], Facts]]


def _headrace(path: str) -> Callable[[], Facts]:
    from headrace.stages import open_data

    reader = open_data(path, fields={"samples": ["wing", "mass", "age", "eggs"], "labels": "kind"})

    def facts() -> Facts:
        rows = reader.read(np.arange(len(reader)))
        owls = np.equal(rows["labels"], sorted(_KINDS).index("owl")).sum()
        return {
            "samples": len(reader),
            "eggs": float(np.asarray(rows["samples"])[:, 3].sum()),
            "owls": int(owls),
        }

    return facts


def _arrow(path: str) -> Callable[[], Facts]:
    table = pyarrow.csv.read_csv(path)
    return lambda: {
        "samples": len(table),
        "eggs": pc.sum(table["eggs"]).as_py(),
        "owls": pc.sum(pc.equal(table["kind"], "owl")).as_py(),
    }


_CONTENDERS: dict[str, _Reading] = {"Headrace": _headrace, "pyarrow.csv": _arrow}


def measure(source: Source, rounds: int, seconds: float) -> list[Comparison]:
    rows, path, tiny = (
        source.samples or _ROWS,
        Path(source.scratch, "all.csv"),
        Path(source.scratch, "tiny.csv"),
    )
    _write(tiny, _TINY)
    expected = _write(path, rows)
    turns: dict[str, list[list[float]]] = {name: [] for name in _CONTENDERS}
    for number in range(min(rounds, _MOST_ROUNDS)):
        for name in list(turns)[:: -1 if number % 2 else 1]:
            command = [sys.executable, "-m", __name__, name, str(tiny), str(path)]
            child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
            if child.returncode:
                raise ChildProcessError(f"{name} failed with the error above")
            figures, facts = json.loads(child.stdout)
            check_same_work(name, facts, expected, {})
            turns[name].append(figures)
    results = []
    for (name, own), target in zip(turns.items(), (None, 1 / _TARGET), strict=True):
        wall, cpu, peak = zip(*own, strict=True)
        results.append(Result(name, {}, target, wall, median(cpu), median(peak)))
    title = (
        f"Opening a CSV file of {rows:,} rows, {path.stat().st_size / 1e6:,.0f} MB "
        f"({len(results[0].figures)} rounds; memory is the rise in the resident set)"
    )
    return [Comparison(title, results, "Seconds", less_is_better=True, work="file", memory_target=_TARGET)]


def _write(path: Path, rows: int) -> Facts:
    rng, eggs, owls = np.random.default_rng(0), 0, 0
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        file.write(b"wing,mass,age,eggs,kind\n")
        for start in range(0, rows, _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, rows - start)
            reals = rng.normal([[30], [500], [5]], [[5], [80], [1]], (3, count)).round(3)
            laid, kinds = rng.integers(0, 1000, count), rng.integers(0, len(_KINDS), count)
            table = pa.table([*reals, laid, pa.array(_KINDS).take(kinds)], names=list("abcde"))
            pyarrow.csv.write_csv(table, file, options)
            eggs, owls = eggs + int(laid.sum()), owls + int((kinds == _KINDS.index("owl")).sum())
    return {"samples": rows, "eggs": eggs, "owls": owls}


def _turn(name: str, tiny: str, path: str) -> None:
    _CONTENDERS[name](tiny)()
    figures: list[Figures] = []
    with measured(figures):
        facts = _CONTENDERS[name](path)
    print(json.dumps([figures[0], facts()]))


if __name__ == "__main__":
    _turn(*sys.argv[1:])
