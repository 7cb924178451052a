"""Data of ten times the store's memory, sorted by label, and its files.

The rows repeat after a few chunks, so that they are quick to write. Chunks are compressed one by one, so they
are no quicker to read. A row's first value is its place among the distinct rows.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

TIMES_MEMORY, CLASSES = 10, 50
_CHUNKS, _DISTINCT_CHUNKS = 240, 7


class Data(NamedTuple):
    name: str
    #: That of one row, of float32.
    shape: tuple[int, ...]
    chunk: int
    batch: int
    chunks: int = _CHUNKS

    @property
    def rows(self) -> int:
        return self.chunks * self.chunk

    @property
    def row_bytes(self) -> int:
        return 4 * int(np.prod(self.shape))

    @property
    def memory(self) -> int:
        """What a contender may keep. It stays the same when chunks are added."""
        return _CHUNKS * self.chunk * self.row_bytes // TIMES_MEMORY

    @property
    def distinct(self) -> int:
        return _DISTINCT_CHUNKS * self.chunk

    def scaled(self, samples: int | None) -> Self:
        """With about so many rows, in as many chunks."""
        chunk = max(1, samples // self.chunks) if samples else self.chunk
        return self._replace(chunk=chunk, batch=min(self.batch, chunk))

    def labels(self, indices: NDArray[Any]) -> NDArray[np.int64]:
        return indices.astype(np.int64) * CLASSES // self.rows

    def values(self) -> NDArray[np.float32]:
        """The distinct rows."""
        rng, size = np.random.default_rng(0), (self.distinct, self.row_bytes // 4)
        if self.name == CELLS.name:
            values = np.log1p(rng.poisson(rng.lognormal(-3, 1.5, size[1]), size), dtype=np.float32)
        else:  # Measurements that drift, with 11 significant bits
            values = (
                rng.standard_normal(size, np.float32).cumsum(axis=1).astype(np.float16).astype(np.float32)
            )
        values[:, 0] = np.arange(self.distinct)
        return values.reshape(-1, *self.shape)

    def __str__(self) -> str:
        size = self.rows * self.row_bytes
        return (
            f"{self.rows:,} {self.name} of {self.row_bytes:,} bytes ({size / 1e6:,.0f} MB) "
            f"through {self.memory / 1e6:,.0f} MB of memory, in batches of {self.batch:,}"
        )


MAPS = Data("maps", (128, 128), chunk=64, batch=64)
VECTORS = Data("vectors", (96,), chunk=11_000, batch=1000)
CELLS = Data("cells", (2000,), chunk=512, batch=512)


def write_zarr(data: Data, path: Path) -> None:
    """With zarr-python's default codec, Zstandard, and the names of dimensions that xarray needs."""
    import zarr

    group, axes = zarr.open_group(path, mode="w"), ("time", "y", "x")[: 1 + len(data.shape)]
    labels = data.labels(np.arange(data.rows))
    group.create_array("labels", data=labels, chunks=(data.chunk,), dimension_names=axes[:1], fill_value=-1)
    write_samples(data, path / "samples", dimension_names=axes)


def write_samples(data: Data, path: Path, **options: Any) -> None:
    import zarr

    shape, chunks = (data.rows, *data.shape), (data.chunk, *data.shape)
    samples = zarr.create_array(path, shape=shape, dtype="f4", chunks=chunks, **options)
    samples[: data.distinct] = data.values()
    for chunk in range(_DISTINCT_CHUNKS, data.chunks):
        # Links spare the disk where only memory is measured.
        copy: Callable[[str, str], object] = shutil.copyfile if chunk < _CHUNKS else os.link
        folders = (path / f"c/{each}" for each in (chunk % _DISTINCT_CHUNKS, chunk))
        shutil.copytree(next(folders), next(folders), copy_function=copy)


def write_hdf5(data: Data, path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        labels = data.labels(np.arange(data.rows))
        file.create_dataset("labels", data=labels, chunks=(data.chunk,), compression="gzip")
        shape, chunks = (data.rows, *data.shape), (data.chunk, *data.shape)
        samples = file.create_dataset("samples", shape, "f4", chunks=chunks, compression="gzip")
        samples[: data.distinct] = data.values()
        file.flush()
        corner = (0,) * len(data.shape)
        for start in range(data.distinct, data.rows, data.chunk):
            _, packed = samples.id.read_direct_chunk((start % data.distinct, *corner))
            samples.id.write_direct_chunk((start, *corner), packed)


def write_parquet(data: Data, path: Path) -> None:
    """With pyarrow's default codec, Snappy. A row is one list, and a chunk is a row group."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    samples = pa.FixedSizeListArray.from_arrays(data.values().ravel(), data.row_bytes // 4)
    schema = pa.schema({"samples": samples.type, "labels": pa.int64()})
    with pq.ParquetWriter(path, schema, use_dictionary=["labels"]) as file:
        for start in range(0, data.rows, data.chunk):
            labels = data.labels(np.arange(start, start + data.chunk))
            file.write_table(
                pa.table([samples.slice(start % data.distinct, data.chunk), labels], schema=schema)
            )


def stored_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
