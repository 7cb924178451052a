"""The first shuffled epoch of data that is larger than memory, beside reading it in order."""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from . import _large
from ._jobs import MOST_ROUNDS, Job, conditions, run, take_turns
from ._large import MAPS, Data, stored_bytes
from ._results import Comparison, Result, number, outcome
from ._workload import Source

HEADRACE = "_with_headrace.shuffled"
_SPEED, _DECODES = 0.3, 1.1


class Format(NamedTuple):
    name: str
    write: Callable[[Data, Path], None]
    library: str
    in_order: str
    #: How many chunks its library is asked for at once. Only zarr-python decodes them side by side.
    chunks: int = 1


FORMATS = ZARR, HDF5, PARQUET = (
    Format("Zarr", _large.write_zarr, "zarr-python", "_with_formats.zarr_python", 8),
    Format("HDF5", _large.write_hdf5, "h5py", "_with_formats.hdf5"),
    Format("Parquet", _large.write_parquet, "pyarrow", "_with_formats.parquet"),
)


def written(data: Data, form: Format, source: Source) -> Path:
    form.write(data, path := Path(source.scratch, f"{data.name}-{data.rows}.{form.name.lower()}"))
    return path


def first_epochs(data: Data, source: Source, rounds: int) -> Iterator[Comparison | str]:
    data, rounds = data.scaled(source.samples), min(rounds, MOST_ROUNDS)
    for form in FORMATS:
        path = written(data, form, source)
        jobs = [Job(HEADRACE, data, path), Job(form.in_order, data, path, {"chunks": form.chunks})]
        # Only the first round has a second epoch.
        two_epochs, in_order = run(jobs[0]._replace(epochs=2), source), run(jobs[1], source)
        theirs, ours = take_turns(jobs[::-1], source, rounds - 1)
        ours, theirs = [two_epochs, *ours], [in_order, *theirs]
        results = [
            Result(
                name,
                {},
                target,
                [data.rows / each.seconds[0] for each in own],
                memory=median(each.memory for each in own),
            )
            for name, target, own in (("Headrace", None, ours), (f"{form.library}, in order", _SPEED, theirs))
        ]
        size = stored_bytes(path)
        yield Comparison(
            f"Spilling {data.name} from {form.name} of {size / 1e6:,.0f} MB: "
            f"the first shuffled epoch of {data} {conditions(source, rounds)}",
            results,
        )
        first, second = max(each.read[0] for each in ours) / size, two_epochs.read[1] / size
        yield (
            f"The first epoch read {first:.2f} times the stored bytes "
            f"(target {outcome(f'{_DECODES}', first <= _DECODES)}), "
            f"and the second {second:.2f} times (target {outcome('0', round(second, 2) == 0)}), at "
            f"{number(data.rows / two_epochs.seconds[1])} samples/s. "
            f"The disk gave {two_epochs.from_disk / 1e6:,.0f} MB in the two."
        )


def measure(source: Source, rounds: int, seconds: float) -> Iterator[Comparison | str]:
    return first_epochs(MAPS, source, rounds)
