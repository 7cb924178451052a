"""A checkpoint's files: Zarr v3 metadata and chunks, with their checksums, written to outlast a crash.

A chunk is its bytes and their CRC-32C, so plain file calls write it straight from the snapshot. They
also keep `errno`, which tells damage from a full disk or a missing permission.
"""

import errno
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from .._ranks._comm import Bytes

VERSION = 1
METADATA = "zarr.json"
MAX_METADATA_BYTES = 64 << 20
MAX_CHUNK_BYTES = 256 << 20
CHECKSUM_BYTES = 4

_REMEDIES = {
    errno.ENOSPC: "The disk is full: free some space",
    errno.EDQUOT: "The disk quota is used up: free some space",
    errno.EFBIG: "Files may not be that large: raise the limit (ulimit -f) or use another disk",
    errno.EROFS: "The file system is read-only: use a folder that can be written",
    errno.EACCES: "The folder is read-only to this user: change its permissions or use another",
}

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY, errno.EBADF)

Document = dict[str, Any]


class Damage(Exception):
    """A checkpoint's files are not as they were written."""


def local_part(rank: int) -> str:
    return f"local-{rank}"


def chunk_path(array: Path, index: int) -> Path:
    return array / f"c.{index}"


def group_document(step: int, ranks: int, **more: object) -> Document:
    attributes = {"headrace_format": VERSION, "step": step, "ranks": ranks} | more
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def array_document(size: int, chunk_size: int, attributes: Document) -> Document:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [size],
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_size]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": 0,
        "codecs": [{"name": "bytes"}, {"name": "crc32c"}],
        "attributes": attributes,
    }


def write_metadata(node: Path, document: Document) -> None:
    text = _compact(_with_attributes(document, crc32c=_metadata_checksum(document)))
    if len(text) > MAX_METADATA_BYTES:
        raise ValueError(
            f"the state's plain Python values take {len(text):,} bytes as JSON, over the limit of "
            f"{MAX_METADATA_BYTES:,}, so the checkpoint was not saved. Keep long lists in tensors or arrays."
        )
    with _durable_file(node / METADATA) as file:
        file.write(text)


def read_metadata(node: Path) -> Document:
    """The node's metadata, still to be passed to `verify_metadata`."""
    path = node / METADATA
    if (size := _file_size(path)) > MAX_METADATA_BYTES:
        raise Damage(f"{_label(path)} has {size:,} bytes, over the limit of {MAX_METADATA_BYTES:,}")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise Damage(f"{_label(path)} is cut off or is not JSON") from None
    if not isinstance(document, dict) or not isinstance(document.get("attributes"), dict):
        raise Damage(f"{_label(path)} has no attributes")
    return document


def verify_metadata(node: Path, document: Document) -> None:
    if not _is_intact(document):
        raise Damage(f"{_label(node / METADATA)} does not match its checksum")


def newer_version(group: Document) -> int | None:
    """The group's format version, if a later release wrote it. That may have other checksums, too."""
    version = group["attributes"].get("headrace_format")
    if type(version) is not int or version <= VERSION:
        return None
    one_bit_off = (version ^ VERSION).bit_count() == 1
    if one_bit_off and _is_intact(_with_attributes(group, headrace_format=VERSION)):
        return None
    return version


def write_chunk(path: Path, data: Bytes) -> None:
    with _durable_file(path) as file:
        file.write(data.data)
        # google_crc32c releases the GIL only for `bytes`, and a read from the page cache makes those
        # without the GIL, which `tobytes` would hold.
        file.seek(0)
        file.write(_chunk_checksum(file.read(len(data))))


def verify_chunk_size(path: Path, chunk_size: int) -> None:
    if (size := _file_size(path)) != chunk_size + CHECKSUM_BYTES:
        raise Damage(f"chunk {_label(path)} has {size:,} bytes, not {chunk_size + CHECKSUM_BYTES:,}")


def read_chunk(path: Path, chunk_size: int) -> Bytes:
    stored = np.empty(chunk_size + CHECKSUM_BYTES, np.uint8)
    with path.open("rb") as file:
        length = file.readinto(stored.data)
    data = stored[:-CHECKSUM_BYTES]
    if length != len(stored) or _chunk_checksum(data) != stored[-CHECKSUM_BYTES:].tobytes():
        raise Damage(f"chunk {_label(path)} does not match its checksum")
    return data


@contextmanager
def explained(doing: str, outcome: str) -> Iterator[None]:
    """A failed write gives neither its file nor what it was for, so this adds both."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the folder and its disk")
        raise OSError(
            error.errno, f"{doing} failed: {error.strerror or error}. {remedy}. {outcome}"
        ) from error


def make_folder(folder: Path) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.is_dir()]):
        missing.mkdir(exist_ok=True)
        sync_folder(missing.parent)


def sync_folder(path: Path) -> None:
    """Some SMB and FUSE mounts cannot sync a folder, and have no other way to make its names durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


@contextmanager
def _durable_file(path: Path) -> Iterator[BinaryIO]:
    with path.open("x+b") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _file_size(path: Path) -> int:
    for place in (path.parent, path):
        if place.is_symlink():
            raise ValueError(f"{_label(place)} is a link, which loading never follows; copy its target there")
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise Damage(f"{_label(path)} is missing") from None
    if not stat.S_ISREG(status.st_mode):
        raise Damage(f"{_label(path)} is not a regular file")
    return status.st_size


def _label(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _chunk_checksum(data: Bytes | bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(CHECKSUM_BYTES, "little")


def _compact(document: Document) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _with_attributes(document: Document, **attributes: object) -> Document:
    return document | {"attributes": document["attributes"] | attributes}


def _metadata_checksum(document: Document) -> int:
    return int(google_crc32c.value(_compact(_with_attributes(document, crc32c=0))))


def _is_intact(document: Document) -> bool:
    return bool(document["attributes"].get("crc32c") == _metadata_checksum(document))
