"""What the built-in readers have in common. A user's reader needs none of it."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._columns import Array, Columns, Indices
from ._encoded import all_decoded
from ._grids import Axes
from ._parcel import Form
from ._series import Series
from ._variable import Box

_MOST_NAMES_SHOWN = 30


@dataclass(frozen=True)
class Field:
    """One field of a reader's samples."""

    #: The shape of one sample. `None` marks a length that differs between samples.
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    #: For class numbers that stand for names: the names, in the order of their numbers.
    classes: tuple[str, ...] | None = None


class Cutting(NamedTuple):
    """How parts of a field's rows are read. The members are as in `Variable`."""

    take_box: Callable[[Indices, Box], Array]
    chunk_shape: tuple[int, ...]
    is_static: bool = False


class Reader(ABC):
    """A built-in reader. A subclass sets `fields` and writes `__len__` and `read_stored`.

    `read_stored` may be called from several threads at once.
    """

    fields: Mapping[str, Field]
    #: The first index of each run of samples that is cheap to read together, if there are such runs.
    chunks: Indices | None = None

    form = Form.MAPPING
    #: Whether reading goes to storage, so that keeping samples in a store can pay.
    on_storage = True
    #: Whether that storage is known to be a disk of this host.
    on_local_disk = False
    #: Whether reading one sample costs as much as reading its whole chunk.
    whole_chunks = False
    #: Whether that is so only once, since it keeps an unpacked copy on this host's disk.
    keeps_copy = False
    #: Whether `read_stored` may give `Encoded` values.
    encodes = False
    #: The mean size of a sample as `read_stored` gives it, where the fields' shapes do not tell.
    sample_bytes: int | None = None
    #: For each field that was packed from several variables, their boundaries.
    packed: Mapping[str, tuple[int, ...]] = {}
    #: Whether neighbouring samples may be pieces of one document.
    cuts_documents = False
    #: Where version 0.1 read this data otherwise, the options that restore that.
    earlier_reading: tuple[str, ...] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_stored(self, indices: Indices) -> Columns:
        """New, writable columns in native byte order. Indices are in range, in any order, and may repeat."""

    def locate(self, index: int) -> str | None:
        """Where a sample is stored, for error messages."""
        return None

    def series(self) -> Series:
        """Which rows follow each other in time."""
        return Series()

    def axes(self) -> Axes:
        """Of the fields whose axes have names."""
        return {}

    def only(self, names: Sequence[str]) -> "Reader | None":
        """A reader of these fields that does not read the others, if there can be one."""
        return None

    def cutting(self, name: str) -> Cutting:
        """For a reader that `only` gave."""
        raise NotImplementedError

    def first_missing(self, field: str | None = None) -> str | None:
        """Where the first missing value of a table is, in one field or in any."""
        return None

    def read(self, indices: ArrayLike) -> Columns:
        """The given samples, as `{field: array or list}` with one row per index."""
        return all_decoded(self.read_stored(checked_indices(indices, len(self))))

    def __getitem__(self, index: int) -> Any:
        """One sample, so that the reader is also a map-style torch dataset."""
        index = operator.index(index)
        columns = self.read([index + len(self) if index < 0 else index])
        sample = {name: column[0] for name, column in columns.items()}
        return tuple(sample.values()) if self.form is Form.TUPLE else sample

    def slice_points(self, field: str) -> list[int]:
        """The boundaries of the variables packed into `field`: running sums of their sizes, from 0."""
        if field not in self.fields:
            raise KeyError(f"there is no field {field!r}; the fields are {', '.join(self.fields)}")
        if field in self.packed:
            return list(self.packed[field])
        shape = self.fields[field].shape
        if None in shape:
            raise ValueError(
                f"the field {field!r} differs in size between samples, so it has no slice points"
            )
        return [0, int(np.prod(np.array(shape, np.int64)))]


def name_of(reader: object) -> str:
    """What messages call a reader."""
    return getattr(reader, "source", "the data") if isinstance(reader, Reader) else type(reader).__name__


def quoted(path: str | Path) -> str:
    """A user's path for a message, with control characters escaped."""
    return repr(str(path))


def listed(names: Iterable[str]) -> str:
    shown = list(map(repr, names))
    rest = len(shown) - _MOST_NAMES_SHOWN
    return ", ".join(shown[:_MOST_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def chunks_of(reader: Any) -> Indices | None:
    """Any reader's `chunks`, if that lists first indices. An existing dataset may mean other things by it."""
    given = getattr(reader, "chunks", None)
    if not isinstance(given, Sequence | np.ndarray) or not len(given):
        return None
    if not isinstance(given[0], int | np.integer) or given[0] != 0:
        return None
    starts = np.ascontiguousarray(given, np.int64)
    if (np.diff(starts) <= 0).any() or starts[-1] >= len(reader):
        raise ValueError(f"{name_of(reader)}.chunks must rise, and stay below its length of {len(reader):,}")
    return starts


def is_decoded_whole(reader: Any) -> bool:
    """Whether it has chunks, and each read of a sample may cost as much as its whole chunk."""
    whole = not isinstance(reader, Reader) or (reader.whole_chunks and not reader.keeps_copy)
    return whole and chunks_of(reader) is not None


def checked_indices(indices: ArrayLike, length: int) -> Indices:
    """`indices` as an int64 vector, each of which is one of `length` samples."""
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"indices must be a flat list of integers, not {array.dtype} of shape {array.shape}")
    outside = (array < 0) | (array >= length)
    if outside.any():
        raise IndexError(f"index {array[outside][0]} is out of range for {length:,} samples")
    return array.astype(np.int64, copy=False)
