"""A time series of maps in Zarr that is larger than memory, beside insitubatch and xbatcher."""

from ._jobs import Job
from ._large import MAPS, TIMES_MEMORY
from ._mixing import compare
from ._results import Comparison
from ._spill import HEADRACE, ZARR, written
from ._workload import CORES, Source


def measure(source: Source, rounds: int, seconds: float) -> list[Comparison | str]:
    data = MAPS.scaled(source.samples)
    path = written(data, ZARR, source)

    def insitubatch(cache_dir: bool, block_chunks: int) -> list[Job]:
        setting = {"cache_dir": cache_dir, "block_chunks": block_chunks}
        return [
            Job(
                "_with_insitubatch.shuffled",
                data,
                path,
                setting | {"max_inflight": count},
                python=source.newer_python,
            )
            for count in (2 * CORES, 32)
        ]

    block = data.chunks // TIMES_MEMORY // 2  # It holds two.
    contenders = {
        "Headrace": [Job(HEADRACE, data, path)],
        "insitubatch": insitubatch(False, block),
        "insitubatch, mapped cache": insitubatch(True, block),
        "insitubatch, mapped cache, one block": insitubatch(True, data.chunks),
        "xbatcher": [Job("_with_xbatcher.shuffled", data, path, {"workers": count}) for count in (0, CORES)],
    }
    return compare("Zarr larger than memory", contenders, source, rounds)
