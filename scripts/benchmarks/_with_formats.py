"""Large data in the order of its file, through each format's own library."""

from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from ._jobs import Epoch, Epochs
from ._large import Data

# The first array imports pandas, which must not be on the clock.
pa.array(np.arange(1))


def _slices(data: Data, group: Any, chunks: int) -> Epoch:
    samples, labels = group["samples"], group["labels"]
    for start in range(0, data.rows, chunks * data.chunk):
        stop = min(start + chunks * data.chunk, data.rows)
        yield np.arange(start, stop), samples[start:stop], labels[start:stop]


def zarr_python(data: Data, path: str, folder: str, chunks: int) -> Epochs:
    yield _slices(data, zarr.open_group(path, mode="r"), chunks)


def hdf5(data: Data, path: str, folder: str, chunks: int) -> Epochs:
    with h5py.File(path) as file:
        yield _slices(data, file, chunks)


def parquet(data: Data, path: str, folder: str, chunks: int) -> Epochs:
    def epoch(file: Any) -> Epoch:
        start = 0
        for batch in file.iter_batches(chunks * data.chunk):
            yield np.arange(start, start := start + len(batch)), batch["samples"].values, batch["labels"]

    # With `pre_buffer`, it would hold the whole file.
    with pq.ParquetFile(path, pre_buffer=False) as file:
        yield epoch(file)
