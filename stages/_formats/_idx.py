"""IDX, the format of MNIST: two zero bytes, a type, a count of axes, their lengths, and big-endian values."""

import gzip
import logging
import re
import struct
from collections.abc import Callable
from functools import partial
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from .._data._named import Fields, NamedReader
from .._data._reader import Reader, listed, quoted
from .._data._variable import ArrayVariable, Variable
from ._files import GZIP_FAULTS, Layout, as_damage, damaged, load
from ._mapped import MappedVariable
from ._versions import FileVersion

_log = logging.getLogger("headrace.stages")

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP = b"\x1f\x8b"
#: The most that deflate can shrink anything.
_BEST_RATIO = 1032
_MOST_AXES = 32
#: As in `train-images-idx3-ubyte.gz` and `train-labels.idx1-ubyte`.
_NAME = re.compile(r"(?!\.)(?P<part>.*)(?P<role>images|labels)[-._]idx\d[-._][a-z]+(\.gz)?", re.IGNORECASE)


def is_idx(path: Path, head: bytes) -> bool:
    if path.is_dir():
        return bool(_by_part(path, "images"))
    if head.startswith(_GZIP):
        try:
            with gzip.open(path) as stream:
                head = stream.read(4)
        except GZIP_FAULTS:
            return bool(_NAME.fullmatch(path.name))  # Opening it says what is wrong.
    return _is_magic(head)


def open_idx(path: Path, fields: Fields | None) -> Reader:
    if path.is_dir():
        path = _choose_images(path)
    variables: dict[str, Callable[[], Variable]] = {"samples": partial(_open_file, path)}
    name = _NAME.fullmatch(path.name)
    if name and name["role"].lower() == "images":
        if labels := _by_part(path.parent, "labels").get(name["part"].lower()):
            variables["labels"] = partial(_open_labels, labels)
        elif fields is None:
            _log.warning("%s has no labels file beside it, so its samples have no labels", quoted(path))
    return NamedReader(quoted(path), variables, fields)


def _is_magic(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _TYPES and head[3] <= _MOST_AXES


def _by_part(folder: Path, role: str) -> dict[str, Path]:
    """A folder's images files or labels files, by the start of their names, such as `train-`."""
    names = [(path, name) for path in folder.iterdir() if (name := _NAME.fullmatch(path.name))]
    found: dict[str, Path] = {}
    for path, name in sorted(names):  # An unpacked file sorts before its .gz, and is preferred.
        if name["role"].lower() == role and path.is_file():
            found.setdefault(name["part"].lower(), path)
    return found


def _choose_images(folder: Path) -> Path:
    images = _by_part(folder, "images")
    training = [path for part, path in images.items() if "train" in re.split(r"[-._]", part)]
    choices = training or list(images.values())
    if len(choices) > 1:
        raise ValueError(
            f"{quoted(folder)} holds several IDX data sets, and no single training set. "
            f"Give the path of one: {listed(path.name for path in images.values())}."
        )
    return choices[0]


def _open_file(path: Path) -> Variable:
    version = FileVersion.of(path)
    source, size = version.source, version.size
    with version, path.open("rb") as file:
        if not file.peek(2).startswith(_GZIP):
            layout = _read_header(source, file)
            if layout.nbytes != size - file.tell():
                raise layout.mismatch(source, f"it holds {size - file.tell():,}")
            return MappedVariable(version, file.tell(), layout)
        with as_damage(source, *GZIP_FAULTS), gzip.GzipFile(fileobj=file) as stream:
            layout = _read_header(source, stream)
            if layout.nbytes > size * _BEST_RATIO:
                raise layout.mismatch(source, f"{size:,} bytes of gzip cannot hold that")
            return ArrayVariable(load(source, stream, layout))


def _open_labels(path: Path) -> Variable:
    stored = _open_file(path)
    if not stored.shape or stored.dtype.kind == "f":
        return stored
    return ArrayVariable(np.asarray(stored.take(np.arange(stored.shape[0] or 0)), np.int64))


def _read_header(source: str, stream: BufferedIOBase) -> Layout:
    magic = stream.read(4)
    if not _is_magic(magic) or len(lengths := stream.read(4 * magic[3])) < 4 * magic[3]:
        raise damaged(source, "it has no whole IDX header")
    shape = struct.unpack(f">{magic[3]}I", lengths)
    if len(shape) == 3:  # Images get a channel axis.
        shape = (shape[0], 1, *shape[1:])
    return Layout(shape, np.dtype(_TYPES[magic[2]]))
