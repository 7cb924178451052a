"""One field as a sharded array, written a shard at a time."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
import zarr
from zarr.codecs import ZstdCodec
from zarr.storage import LocalStore, StorePath

from .._reading import Array
from ._staging import write_metadata

#: A shuffled read decodes a whole chunk for each row, so a chunk is one row, or about a disk block of them.
_CHUNK_BYTES = 2**13
#: Each read fetches its shard's index, which takes 16 bytes a chunk.
_MOST_CHUNKS_PER_SHARD = 2**12


class ArrayWriter:
    """Takes `count` rows in order. They must be like `first`, which is only looked at."""

    def __init__(self, folder: Path, first: Array, count: int, shard_bytes: int) -> None:
        self._folder, self._written, self._held = folder, 0, 0
        chunk_rows, shard_rows = _layout(_row_bytes(first), count, shard_bytes)
        row = [max(1, length) for length in first.shape[1:]]
        files: dict[str, Any] = {}
        zarr.create_array(
            files,
            shape=(count, *first.shape[1:]),
            dtype=str if first.dtype.kind == "T" else first.dtype,
            chunks=(chunk_rows, *row),
            shards=(shard_rows, *row),
            compressors=ZstdCodec(level=1, checksum=True),
        )
        self._metadata = json.loads(files["zarr.json"].to_bytes())
        self._array = _open_unfinished(folder, self._metadata, numeric=first.dtype.kind in "biufc")
        self._shard = np.empty((shard_rows, *first.shape[1:]), first.dtype)

    def append(self, rows: Array) -> None:
        while len(rows):
            fitting, rows = np.split(rows, [len(self._shard) - self._held])
            self._shard[self._held : self._held + len(fitting)] = fitting
            self._held += len(fitting)
            if self._held == len(self._shard):
                self._write()

    def finish(self) -> None:
        self._write()
        write_metadata(self._folder, self._metadata)

    def _write(self) -> None:
        rows = self._shard[: self._held]
        if rows.size:
            try:
                self._array[self._written : self._written + len(rows)] = rows
            except ValueError as error:  # TensorStore's type for a full disk
                cause = str(error).partition(" [")[0]
                raise OSError(f"the store could not be written ({cause}). Check the free space.") from None
        self._written, self._held = self._written + len(rows), 0


def _row_bytes(rows: Array) -> int:
    text = int(np.strings.str_len(rows).sum()) if rows.dtype.kind == "T" else 0
    return max(1, (rows.nbytes + text) // len(rows))


def _layout(row_bytes: int, count: int, shard_bytes: int) -> tuple[int, int]:
    """The rows in a chunk and in a shard."""
    chunk_rows = min(count, max(1, _CHUNK_BYTES // row_bytes))
    chunks = min(-(-count // chunk_rows), shard_bytes // (chunk_rows * row_bytes), _MOST_CHUNKS_PER_SHARD)
    return chunk_rows, chunk_rows * max(1, chunks)


def _open_unfinished(folder: Path, metadata: dict[str, Any], *, numeric: bool) -> Any:
    """An array whose metadata is not on disk. It stores every chunk, so a reader can tell a lost one."""
    if not numeric:
        place = StorePath(LocalStore(folder))
        return zarr.Array(zarr.AsyncArray(dict(metadata), place, config={"write_empty_chunks": True}))  # type: ignore[call-overload]
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": f"{folder.resolve()}/"},
        "metadata": metadata,
        "store_data_equal_to_fill_value": True,
    }
    return tensorstore.open(spec, open=True, assume_metadata=True).result()
