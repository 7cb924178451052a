"""What formats need of a file: its first bytes, the raw arrays in it, and the error for damage."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from gzip import BadGzipFile
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Literal

import numpy as np

# `np.unique` would import it during a read, and a child that was forked just then would hang on it.
import numpy.ma

from ...store._internal import usable_memory
from .._data._columns import Array
from .._data._machine import raise_machine_fault
from .._data._reader import listed, quoted

_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
_HEAD_BYTES = 1024
#: Where a format has no chunks, rows that take about this much count as one.
RUN_BYTES = 2**20
#: What reading a damaged gzip stream raises.
GZIP_FAULTS = (EOFError, zlib.error, BadGzipFile)


def head_of(path: Path) -> bytes:
    """The bytes by which formats are told."""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `part2` before `part10`."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def check_one_split(folder: Path, paths: Iterable[Path]) -> None:
    splits = sorted({name for path in paths for name in _SPLIT.findall(path.name.lower())})
    if len(splits) > 1:
        raise ValueError(
            f"the folder {quoted(folder)} holds files named for {listed(splits)}, which would be mixed into "
            f"one data set. Choose some with a glob, such as {quoted(folder / f'*{splits[-1]}*')}."
        )


def damaged(source: str, fault: str) -> ValueError:
    return ValueError(f"{source} is cut off or damaged: {fault}. Copy or write it again.")


@contextmanager
def as_damage(source: str, *kinds: type[Exception]) -> Iterator[None]:
    """A library's errors of these kinds name the file, unless the machine is at fault."""
    try:
        yield
    except kinds as error:
        raise_machine_fault(error, source)
        raise damaged(source, repr(str(error)[:300])) from error


@dataclass(frozen=True)
class Layout:
    """What a header says about the bytes after it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Any, offset: int = 0) -> Array:
        return np.ndarray(self.shape, self.dtype, buffer, offset, order=self.order)

    def mismatch(self, source: str, found: str) -> ValueError:
        data = f"{self.nbytes:,} bytes of data ({self.dtype.name} of shape {self.shape})"
        return damaged(source, f"its header describes {data}, but {found}")


def load(source: str, stream: BufferedIOBase, layout: Layout) -> Array:
    """The rest of `stream`, which must be exactly the array."""
    memory = usable_memory()
    if layout.nbytes > memory:
        raise ValueError(
            f"{source} unpacks to {layout.nbytes:,} bytes, more than this machine's {memory:,} bytes of "
            "memory. Store it uncompressed, or as Zarr: those are read in place."
        )
    data = np.empty(layout.nbytes, np.uint8)
    filled = 0
    # In pieces, because a decompressor's `readinto` makes a second copy of all that it is asked for.
    while count := stream.readinto(data[filled : filled + RUN_BYTES].data):
        filled += count
    if filled < layout.nbytes:
        raise layout.mismatch(source, f"it holds {filled:,}")
    if stream.read(1):  # Reaching the end also has the checksum verified.
        raise layout.mismatch(source, "it holds more")
    return layout.view(data)
