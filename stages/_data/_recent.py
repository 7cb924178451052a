"""The chunks that readers in this process have decoded last, where the same one is soon needed again."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from ._columns import Array, Indices
from ._lock import ProcessLock
from ._variable import Box, Derived, Variable

_MOST_BYTES = 2**28


class _Recent:
    """Arrays of any library that have `nbytes`. A forked child starts with them."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._arrays: OrderedDict[Hashable, Any] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable, read: Callable[[], Any]) -> Any:
        with self._lock():
            if key in self._arrays:
                self._arrays.move_to_end(key)
                return self._arrays[key]
        array = read()
        with self._lock():
            if key not in self._arrays:
                self._arrays[key] = array
                self._bytes += array.nbytes
            while self._bytes > _MOST_BYTES and len(self._arrays) > 1:
                self._bytes -= self._arrays.popitem(last=False)[1].nbytes
        return array


recent = _Recent()


class _Remembered(Derived):
    def __init__(self, stored: Variable) -> None:
        super().__init__(stored)
        self.dtype, self.classes, self.slice_points = stored.dtype, stored.classes, stored.slice_points
        #: Calls side by side would each read the same chunk. It also tells its chunks from others'.
        self._lock = ProcessLock()

    def take(self, indices: Indices) -> Array:
        rows = self.chunk_rows or 1
        result = np.empty((len(indices), *self.row_shape), self.dtype.newbyteorder("="))
        numbers, places = np.divmod(indices, rows)
        for number in np.unique(numbers).tolist():
            with self._lock():
                chunk = recent.get((self._lock, number), partial(self._read, number * rows, rows))
            inside = numbers == number
            result[inside] = chunk[places[inside]]
        return result

    def _read(self, first: int, rows: int) -> Array:
        return np.asarray(self._stored.take(np.arange(first, min(first + rows, self.shape[0] or 0))))

    def take_box(self, indices: Indices, box: Box) -> Array:
        return self._stored.take_box(indices, box)

    def chunk_shape(self) -> tuple[int, ...]:
        return self._stored.chunk_shape()


def remembered(variable: Variable, rows: int | None) -> Variable:
    """`variable`, with its latest chunks kept if each lies beside several of another's, of `rows` rows.

    Labels are usually stored so, and would be decoded again with each chunk of the samples.
    """
    own = variable.chunk_rows or 0
    plain = variable.dtype.kind in "biufc" and None not in variable.shape and variable.chunk_starts is None
    small = own * variable.row_size * variable.dtype.itemsize <= _MOST_BYTES // 8
    wanted = variable.whole_chunks and plain and small and own > (rows or own) and not variable.is_static
    return _Remembered(variable) if wanted and not variable.encodes else variable
