"""Whether a netCDF-3 file is whole. Its library gives zeros for what is past the end, and no offsets."""

import math
import os
from typing import BinaryIO

from .._versions import FileVersion

#: By the number of each type.
_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), 1))


def check_whole(file: FileVersion) -> None:
    try:
        with file.path.open("rb") as stream:
            needed = _Header(stream).end()
    except (EOFError, LookupError):
        fault = "its header is incomplete"
    else:
        if needed <= file.size:
            return
        fault = f"its header describes {needed:,} bytes, but it has {file.size:,}"
    raise ValueError(f"{file.source} is cut off or damaged: {fault}. Copy or write it again.")


class _Header:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, version = stream, stream.read(4)[3]
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def end(self) -> int:
        """Where the last value ends."""
        records, lengths = self._number(), []
        for _ in self._list():
            self._skip(1)
            lengths.append(self._number())
        self._skip_attributes()
        fixed: list[tuple[int, int]] = []
        growing: list[tuple[int, int]] = []
        for _ in self._list():
            self._skip(1)
            shape = [lengths[self._number()] for _ in range(self._number())]
            self._skip_attributes()
            size = math.prod(filter(None, shape)) * _BYTES[self._number(4)]
            self._number()  # The size again, unless it is too large.
            (growing if 0 in shape else fixed).append((self._number(self._offset_bytes), size))
        # Records interleave the growing variables, each padded unless it is the only one.
        step = sum(size + -size % 4 * (len(growing) > 1) for _, size in growing)
        last = [(start + (records - 1) * step, size) for start, size in growing if records]
        return max((start + size for start, size in fixed + last), default=0)

    def _number(self, size: int = 0) -> int:
        size = size or self._count_bytes
        if len(data := self._stream.read(size)) < size:
            raise EOFError
        return int.from_bytes(data)

    def _list(self) -> range:
        self._number(4)
        return range(self._number())

    def _skip(self, item_bytes: int) -> None:
        size = self._number() * item_bytes
        self._stream.seek(min(size + -size % 4, 2**40), os.SEEK_CUR)

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip(1)
            self._skip(_BYTES[self._number(4)])
