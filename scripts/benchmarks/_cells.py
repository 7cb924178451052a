"""AnnData in Zarr that is larger than memory, beside annbatch. `X` is dense, since Headrace reads no CSR."""

from pathlib import Path

from ._jobs import Job, run
from ._large import CELLS
from ._mixing import compare
from ._results import Comparison
from ._spill import HEADRACE
from ._workload import Source


def measure(source: Source, rounds: int, seconds: float) -> list[Comparison | str]:
    data, path = CELLS.scaled(source.samples), Path(source.scratch, "cells.zarr")
    run(Job("_with_annbatch.write", data, path, epochs=0, python=source.newer_python), source)

    def annbatch(convert: bool) -> list[Job]:
        setting = {"convert": convert, "chunk_size": data.chunk}
        return [Job("_with_annbatch.shuffled", data, path, setting, python=source.newer_python)]

    contenders = {
        "Headrace": [Job(HEADRACE, data, path, {"fields": {"samples": "X", "labels": "obs/label"}})],
        "annbatch, with its pre-shuffle": annbatch(True),
        "annbatch, in place": annbatch(False),
    }
    return compare("AnnData with a dense X", contenders, source, rounds)
