"""The first shuffled epoch of Fashion-MNIST in compressed chunks: what the Zarr and HDF5 workloads share.

Each epoch opens the data anew, so nothing that an earlier one decoded is at hand.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.stages import Loader, open_data

from . import _fashion
from ._fashion import BATCH
from ._workload import Epoch, Facts, Source, Tick

FIELDS = ("samples", "labels")
CHUNK_ROWS = 1000
#: More than the decoded data.
CACHE_BYTES = 2**27
#: Decoding the chunks again for each batch takes minutes per epoch, so only so many such batches are checked.
_UNCACHED_BATCHES_CHECKED = 4

Indices: TypeAlias = NDArray[np.int64]
#: A batch's indices, images and labels.
Rows: TypeAlias = tuple[Indices, Any, Any]


def shuffled(count: int) -> Iterator[Indices]:
    order = np.random.default_rng().permutation(count)
    return (order[start : start + BATCH] for start in range(0, count, BATCH))


def headrace_epoch(source: Source, path: str) -> Epoch:
    def batches() -> Iterator[Rows]:
        with Loader(open_data(path), BATCH) as loader:
            for batch in loader:
                yield batch.indices, batch["samples"], batch["labels"]

    return first_epoch(source, batches)


def whole_epoch(source: Source, read: Callable[[], list[Any]]) -> Epoch:
    def batches() -> Iterator[Rows]:
        images, labels = read()
        yield np.arange(len(labels)), images, labels

    return first_epoch(source, batches)


def first_epoch(source: Source, batches: Callable[[], Iterable[Rows]], *, cached: bool = True) -> Epoch:
    """Where chunks are decoded once, an epoch starts slowly and ends fast, so a turn holds whole epochs."""

    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        if inspect:
            return _inspect(source, islice(batches(), None if cached else _UNCACHED_BATCHES_CHECKED), cached)
        count = 0
        for _, _, labels in batches():
            count += len(labels)
            if not cached:
                tick(len(labels))
        if cached:
            tick(count)
        return {"samples": count}

    return epoch


def _inspect(source: Source, batches: Iterable[Rows], complete: bool) -> Facts:
    images, labels = _fashion.arrays(source)
    seen = np.zeros(len(labels), np.int64)
    for indices, their_images, their_labels in batches:
        if not (
            np.array_equal(their_images, images[indices]) and np.array_equal(their_labels, labels[indices])
        ):
            raise ValueError("a batch holds other rows than its indices name")
        np.add.at(seen, indices, 1)
    return {"samples": int(seen.sum()) if complete else len(labels), "most uses of a sample": int(seen.max())}
