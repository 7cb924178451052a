"""The first shuffled epoch from HDF5, with gzip at h5py's default level."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from . import _fashion
from ._chunks import CACHE_BYTES, CHUNK_ROWS, FIELDS, Rows, first_epoch, headrace_epoch, shuffled, whole_epoch
from ._workload import Contender, Epoch, Source, Workload


def _path(source: Source) -> str:
    return f"{source.scratch}/fashion.h5"


def _write(source: Source) -> None:
    with h5py.File(_path(source), "w") as file:
        for name, array in zip(FIELDS, _fashion.arrays(source), strict=True):
            chunks = (min(CHUNK_ROWS, len(array)), *array.shape[1:])
            file.create_dataset(name, data=array, chunks=chunks, compression="gzip")


def _random_reads(source: Source, cache_bytes: int | None = None) -> Epoch:
    def batches() -> Iterator[Rows]:
        with h5py.File(_path(source), rdcc_nbytes=cache_bytes) as file:
            images, labels = (file[name] for name in FIELDS)
            for rows in map(np.sort, shuffled(len(labels))):  # h5py takes only rising indices
                yield rows, images[rows], labels[rows]

    return first_epoch(source, batches, cached=cache_bytes is not None)


def _whole(source: Source) -> Epoch:
    def read() -> list[Any]:
        with h5py.File(_path(source)) as file:
            return [file[name][:] for name in FIELDS]

    return whole_epoch(source, read)


WORKLOAD = Workload(
    "HDF5: the first shuffled epoch of Fashion-MNIST in batches of 64, from gzip chunks of 1,000",
    [
        Contender("Headrace", lambda source: headrace_epoch(source, _path(source))),
        Contender("h5py, random reads", _random_reads, target=20),
        Contender(
            "h5py, random reads, cache for all chunks", lambda source: _random_reads(source, CACHE_BYTES)
        ),
        Contender("h5py, whole array, unshuffled", _whole, target=0.5),
    ],
    tolerances={},
    set_up=_write,
)
