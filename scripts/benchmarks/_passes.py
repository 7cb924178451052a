"""How often a shuffled epoch reads data that is larger than memory, with `spill=False`."""

from ._jobs import Job, conditions, run
from ._large import MAPS, TIMES_MEMORY, VECTORS, Data, stored_bytes
from ._results import markdown, number, outcome
from ._spill import HDF5, HEADRACE, PARQUET, ZARR, Format, written
from ._workload import Source

_TARGET = 15


def _row(data: Data, form: Format, source: Source) -> list[str]:
    path = written(data, form, source)
    job = run(Job(HEADRACE, data, path, {"spill": False}), source)
    passes = job.read[0] / stored_bytes(path)
    counted = [
        f"{data.rows:,}",
        f"{data.row_bytes:,}",
        number(passes),
        outcome(f"{_TARGET}", passes <= _TARGET),
    ]
    return [form.name, *counted, number(job.seconds[0]), number(job.memory / 1e6)]


def measure(source: Source, rounds: int, seconds: float) -> list[str]:
    head = ["Format", "Rows", "Bytes a row", "Passes", "Target", "Seconds", "Peak MB"]
    cases = [(MAPS, ZARR), (MAPS, HDF5), (VECTORS, ZARR), (VECTORS, PARQUET)]
    rows = [_row(data.scaled(source.samples), form, source) for data, form in cases]
    title = f"An epoch of {TIMES_MEMORY} times the store's memory, with `spill=False` {conditions(source, 1)}"
    return [f"{title}\n\n{markdown([head, *rows])}"]
