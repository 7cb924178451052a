"""Peak memory on data of ten and of a hundred times the store's memory, beside the stated bound."""

import inspect
from collections.abc import Iterator

from headrace.stages import Loader

from ._jobs import Job, conditions, run
from ._large import MAPS, VECTORS, Data
from ._results import markdown, number, outcome
from ._spill import HDF5, HEADRACE, PARQUET, ZARR, Format, written
from ._workload import Source

_MIB, _GROWTH = 2**20, 10


def _bound(data: Data, memory: int) -> int:
    """That of docs/concepts/resources.md, less what it allows for the calls under way."""
    loader = 2 * memory + 10 * max(data.batch * data.row_bytes, 8 * _MIB) + 256 * _MIB
    return loader + data.memory


def _rows(data: Data, form: Format, memory: int, source: Source) -> Iterator[list[str]]:
    peaks = []
    # Only Zarr is quick to write at the larger size.
    for sized in (data, data._replace(chunks=_GROWTH * data.chunks)) if form is ZARR else (data,):
        job = run(Job(HEADRACE, sized, written(sized, form, source), {"memory": memory}), source)
        peaks.append(job.memory)
        bound = _bound(sized, memory)
        sizes = [
            number(size / 1e6) for size in (sized.rows * data.row_bytes, data.memory, memory, job.memory)
        ]
        growth = number(job.memory / peaks[0]) if sized is not data else ""
        yield [
            form.name,
            f"{data.row_bytes:,}",
            *sizes,
            outcome(number(bound / 1e6), job.memory <= bound),
            growth,
            number(job.seconds[0]),
        ]


def measure(source: Source, rounds: int, seconds: float) -> list[str]:
    head = [
        "Format",
        "Bytes a row",
        "Data MB",
        "Store's memory",
        "Loader's memory",
        "Peak MB",
        "Bound",
        "Growth",
        "Seconds",
    ]
    maps, vectors = MAPS.scaled(source.samples), VECTORS.scaled(source.samples)
    default = inspect.signature(Loader).parameters["memory"].default
    cases = [(maps, ZARR, default), (vectors, ZARR, vectors.memory)]
    cases += [(maps, form, maps.memory) for form in (HDF5, PARQUET)]
    rows = [row for case in cases for row in _rows(*case, source)]
    return [f"A shuffled epoch {conditions(source, 1)}\n\n{markdown([head, *rows])}"]
