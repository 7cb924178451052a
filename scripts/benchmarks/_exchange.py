"""A store of 1 MB samples on two ranks, on each engine, beside an `Alltoall` of as many bytes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from torch import distributed

from headrace.stages import Loader
from headrace.store import DataStore

from ._results import Comparison, Result
from ._two_ranks import timed
from ._workload import Source

_SAMPLE, _BATCH, _SAMPLES = 2**20, 64, 4096


class _Filled:
    thread_safe = True

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def read(self, indices: NDArray[np.int64]) -> dict[str, NDArray[np.uint8]]:
        return {"samples": np.repeat(indices.astype(np.uint8)[:, None], _SAMPLE, axis=1)}


def measure(source: Source, rounds: int, seconds: float) -> list[Comparison]:
    """A turn is an epoch. Each rank ends up with its share of each batch, of which half was the other's."""
    samples = max(_BATCH, (source.samples or _SAMPLES) // _BATCH * _BATCH)
    # Ranks that torch numbers otherwise than MPI does talk through gloo, as those of torchrun do.
    meeting, rank = Path(source.scratch, "exchange").resolve().as_uri(), 1 - MPI.COMM_WORLD.rank
    distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    with_mpi, without = (
        Loader(_Filled(samples), _BATCH, store=DataStore("preload"), ranks=ranks)
        for ranks in (None, distributed.group.WORLD)
    )
    sent, received = np.ones((2, _BATCH // MPI.COMM_WORLD.size * _SAMPLE), np.uint8)

    def headrace(loader: Loader) -> None:
        # Closing drops what was prefetched, so that nothing is exchanged off the clock.
        with loader:
            for batch in loader:
                if not np.array_equal(batch["samples"][:, -1], batch.indices.astype(np.uint8)):
                    raise ValueError("a batch holds other samples than its indices say")

    def alltoall() -> None:
        for _ in range(len(with_mpi)):
            MPI.COMM_WORLD.Alltoall(sent, received)

    turns: list[Callable[[], None]] = [partial(headrace, with_mpi), partial(headrace, without), alltoall]
    _, *times = [list(map(timed, turns)) for _ in range(1 + rounds)]
    distributed.destroy_process_group()
    mpi, gloo, bare = [[samples / each for each in column] for column in zip(*times, strict=True)]
    title = f"Exchange on 2 ranks: 1 MB samples in global batches of {_BATCH}"
    return [
        Comparison(title, [Result("Headrace", {}, None, mpi), Result("Bare Alltoall", {}, 0.5, bare)]),
        Comparison(f"{title}, by engine", [Result("gloo", {}, None, gloo), Result("MPI", {}, 0.5, mpi)]),
    ]
