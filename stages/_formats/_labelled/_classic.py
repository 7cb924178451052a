"""Where a netCDF-3 file keeps its values.

Its library tells no offsets, reads far slower than a map, and gives zeros for what is past the file's end.
"""

import math
import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from ....pipeline._internal import allocate
from ..._data._columns import Array, Indices
from ..._data._variable import Variable
from .._files import Layout, damaged
from .._mapped import MappedVariable, fill
from .._versions import FileVersion

_CODES = ("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8")
_TYPES = {number: np.dtype(f">{code}") for number, code in enumerate(_CODES, 1)}


class _Place(NamedTuple):
    start: int
    layout: Layout
    #: The bytes in each record, if it lies along the unlimited dimension.
    record_bytes: int


class Classic:
    def __init__(self, file: FileVersion) -> None:
        self._file = file
        try:
            with file.path.open("rb") as stream:
                self._places = dict(_Header(stream).places())
        except (EOFError, LookupError):
            raise damaged(file.source, "its header is incomplete") from None
        # Records interleave their variables, each padded unless it is the only one.
        sizes = [place.record_bytes for place in self._places.values() if place.record_bytes]
        self._step = sum(map(_padded, sizes)) if len(sizes) > 1 else sum(sizes)
        for start, layout, record_bytes in self._places.values():
            between = (layout.shape[0] - 1) * (self._step - record_bytes) if record_bytes else 0
            if layout.nbytes and start + layout.nbytes + between > file.size:
                raise layout.mismatch(file.source, "the file ends before the last of them")

    def rows(self, path: str, shape: tuple[int, ...], axis: int) -> Variable | None:
        if (place := self._places.get(path[1:])) is None or place.layout.shape != shape:
            return None
        if place.record_bytes in (0, self._step):
            return MappedVariable(self._file, place.start, place.layout, axis)
        return None if axis else _Records(self._file, place, self._step)


class _Records(MappedVariable):
    def __init__(self, file: FileVersion, place: _Place, step: int) -> None:
        super().__init__(file, place.start, place.layout)
        self._place, self._step = place, step

    def take(self, indices: Indices) -> Array:
        start, layout, size = self._place
        data = allocate((len(indices) * size,), np.dtype(np.uint8))
        if len(indices):
            starts = start + indices.astype(np.int64) * self._step
            with self._file:
                fill(self._file, data, starts, np.full(len(indices), size))
        return np.ndarray((len(indices), *layout.shape[1:]), self.dtype, data)

    def _strides(self) -> list[int]:
        return [self._step, *super()._strides()[1:]]


class _Header:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, version = stream, stream.read(4)[3]
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def places(self) -> Iterator[tuple[str, _Place]]:
        records = self._number()
        lengths = [self._number() for _ in self._names()]  # The unlimited one has 0.
        self._skip_attributes()
        for name in self._names():
            shape = [lengths[self._number()] for _ in range(self._number())]
            self._skip_attributes()
            dtype = _TYPES[self._number(4)]
            self._number()  # Its size, unless that is too large.
            layout = Layout(tuple(length or records for length in shape), dtype)
            record_bytes = math.prod(shape[1:]) * dtype.itemsize if 0 in shape else 0
            yield name, _Place(self._number(self._offset_bytes), layout, record_bytes)

    def _number(self, size: int = 0) -> int:
        size = size or self._count_bytes
        if len(data := self._stream.read(size)) < size:
            raise EOFError
        return int.from_bytes(data)

    def _names(self) -> Iterator[str]:
        """Of the entries in a list. The caller reads the rest of each."""
        self._number(4)
        for _ in range(self._number()):
            size = min(self._number(), 2**16)
            yield self._stream.read(_padded(size))[:size].decode(errors="replace")

    def _skip_attributes(self) -> None:
        for _ in self._names():
            size = _TYPES[self._number(4)].itemsize * self._number()
            self._stream.seek(min(_padded(size), 2**32), os.SEEK_CUR)


def _padded(size: int) -> int:
    return size + -size % 4
