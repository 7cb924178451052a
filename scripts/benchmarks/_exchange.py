"""Batches of 1 MB samples from a store on two ranks, beside an `Alltoall` that moves as many bytes."""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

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
    loader = Loader(_Filled(samples), _BATCH, store=DataStore("preload"))
    sent, received = np.ones((2, _BATCH // MPI.COMM_WORLD.size * _SAMPLE), np.uint8)

    def headrace() -> None:
        # Closing drops what was prefetched, so that nothing is exchanged off the clock.
        with loader:
            for batch in loader:
                if not np.array_equal(batch["samples"][:, -1], batch.indices.astype(np.uint8)):
                    raise ValueError("a batch holds other samples than its indices say")

    def alltoall() -> None:
        for _ in range(len(loader)):
            MPI.COMM_WORLD.Alltoall(sent, received)

    _, *times = [(timed(headrace), timed(alltoall)) for _ in range(1 + rounds)]
    ours, bare = [[samples / each for each in column] for column in zip(*times, strict=True)]
    results = [Result("Headrace", {}, None, ours), Result("Bare Alltoall", {}, 0.5, bare)]
    return [Comparison(f"Exchange on 2 ranks: 1 MB samples in global batches of {_BATCH}", results)]
