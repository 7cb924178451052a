"""The Zarr store that `headrace convert` writes. It gets its name only once it is whole."""

import errno
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
import zarr
from tqdm import tqdm
from zarr.codecs import ZstdCodec
from zarr.storage import LocalStore, StorePath

from ._reading import Array, Reader
from ._terminal import say

#: Of the attribute `headrace`, which docs/guides/command.md describes.
_VERSION = 1
_SHARD_BYTES = 2**26
#: Each field fills one shard in memory, so with many fields the shards shrink.
_ALL_SHARDS_BYTES = 2**28
#: A shuffled read decodes a whole chunk for each row, so a chunk is one row, or about a disk block of them.
_CHUNK_BYTES = 2**13
#: Each read fetches its shard's index, which takes 16 bytes a chunk.
_MOST_CHUNKS_PER_SHARD = 2**12
#: How some SMB and FUSE mounts refuse to sync a folder.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY, errno.EBADF)


def check_free(out: Path) -> None:
    if ":/" in str(out):
        raise ValueError(f"{str(out)!r} is a URL, but the store is written to a disk. Upload it afterwards.")
    if os.path.lexists(out):
        raise FileExistsError(f"{str(out)!r} exists, and is never overwritten. Remove it, or name another.")


def write_store(out: Path, reader: Reader, blocks: Iterable[Mapping[str, Array]]) -> None:
    """`blocks` are all of `reader`'s samples, in order."""
    arrays = _array_names(reader.fields)
    shard_bytes = min(_SHARD_BYTES, _ALL_SHARDS_BYTES // len(arrays))
    writers: dict[str, _ArrayWriter] = {}
    count = len(reader)
    with staged(out) as folder, tqdm(total=count, desc="converting", unit=" samples", disable=None) as bar:
        for block in blocks:
            for name, rows in block.items():
                if name not in writers:
                    writers[name] = _ArrayWriter(folder / arrays[name], rows, count, shard_bytes)
                writers[name].append(rows)
            bar.update(len(rows))
        for writer in writers.values():
            writer.finish()
        fields = [_description(reader, name, array) for name, array in arrays.items()]
        attributes: dict[str, Any] = {"headrace": {"version": _VERSION, "fields": fields}}
        _keep_series(
            folder, reader.series(), _array_names([*arrays.values(), "_times"])["_times"], attributes
        )
        _write_metadata(folder, {"zarr_format": 3, "node_type": "group", "attributes": attributes})


def _keep_series(folder: Path, series: Any, array: str, attributes: dict[str, Any]) -> None:
    """So that windows of the store stop where those of its source do."""
    if series.times is not None:
        writer = _ArrayWriter(folder / array, series.times, len(series.times), _SHARD_BYTES)
        writer.append(series.times)
        writer.finish()
        attributes["headrace"]["times"] = {"array": array, "scale": series.scale}
        attributes["coordinates"] = array
    if len(breaks := series.unshown()):
        attributes["headrace"]["breaks"] = breaks.tolist()


def _array_names(fields: Iterable[str]) -> dict[str, str]:
    """A folder's name for each field, whose own may be any text. Some file systems ignore letter case."""
    names: dict[str, str] = {}
    taken = set()
    for field in fields:
        name = stem = re.sub(r"[^A-Za-z0-9-]+", "_", field).strip("_")[:80] or "field"
        count = 1
        while name.lower() in taken:
            count += 1
            name = f"{stem}_{count}"
        taken.add(name.lower())
        names[field] = name
    return names


def _description(reader: Reader, name: str, array: str) -> dict[str, Any]:
    described: dict[str, Any] = {"name": name, "array": array}
    field = reader.fields[name]
    if field.classes is not None:
        described["classes"] = list(field.classes)
    if None not in field.shape and len(points := reader.slice_points(name)) > 2:
        described["slice_points"] = [int(point) for point in points]
    return described


class _ArrayWriter:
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
        _write_metadata(self._folder, self._metadata)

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


def _write_metadata(folder: Path, metadata: Mapping[str, Any]) -> None:
    """Make `folder` a Zarr array or group. Until then no Zarr library opens it."""
    folder.mkdir(exist_ok=True)
    (folder / "zarr.json").write_text(json.dumps(metadata, indent=1))


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A new folder beside `out`, which becomes `out` if the block ends well, and is removed if not."""
    stem = f"{out.name}.partial-"
    out.parent.mkdir(parents=True, exist_ok=True)
    for other in out.parent.iterdir():
        if other.name.startswith(stem):
            say(f"{str(other)!r} is from another conversion. Unless that is still running, remove it.")
    folder = out.with_name(stem + secrets.token_hex(4))
    folder.mkdir()
    try:
        yield folder
        # Otherwise the new name could survive a power cut that the contents do not.
        for path in (*folder.rglob("*"), folder):
            _flush(path)
        check_free(out)
        folder.rename(out)  # This fails too if another conversion has just finished there.
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    _flush(out.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED or not path.is_dir():
            raise
    finally:
        os.close(descriptor)
