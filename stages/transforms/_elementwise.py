"""Transforms that treat each value by itself. They state their arithmetic once, for the host or a device."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import allocate
from .._data._arithmetic import Operation
from .._data._columns import Array
from .._data._parcel import Parcel
from .._data._random import Draws
from ._transform import RowWise, blocks

FLOAT32 = np.dtype(np.float32)

_ON_THE_HOST: dict[str, np.ufunc] = {"sub_": np.subtract, "mul_": np.multiply, "div_": np.divide}
#: NumPy copies runs shorter than its buffer, such as one channel of a small image, before working on them.
_BUFFER = 256


class Arithmetic(NamedTuple):
    """Convert to `dtype`, then do the `operations` in turn."""

    dtype: np.dtype[Any]
    operations: list[Operation]

    def write(self, results: Array, values: Array) -> None:
        results[...] = values
        for method, operand in self.operations:
            _ON_THE_HOST[method](results, operand, results)


class Elementwise(RowWise):
    """A subclass writes `_arithmetic`. When it ends a loader's list, that can be left for the device."""

    @abstractmethod
    def _arithmetic(self, field: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Arithmetic:
        """What is done to samples of this type and shape. uint8 and float32 must come out as float32."""

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        arithmetic = self._arithmetic(field, rows.dtype, rows.shape[1:])
        results = rows if arithmetic.dtype == rows.dtype else allocate(rows.shape, arithmetic.dtype)
        if len(arithmetic.operations) < 2 or rows.ndim < 3:  # Blocks pay only for several passes over images.
            arithmetic.write(results, rows)
            return results
        with np.errstate():  # restores this thread's buffer size
            np.setbufsize(_BUFFER)
            for block in blocks(rows):
                arithmetic.write(results[block], rows[block])
        return results

    def _defer(self, batch: Parcel, draws: Draws) -> None:
        """As `_run`, except that uint8 fields stay so, and the batch owes their arithmetic."""
        others = []
        for field in self.fields:
            rows = batch.columns.get(field)
            if isinstance(rows, np.ndarray) and rows.dtype == np.uint8 and rows.ndim:
                arriving = FLOAT32 if field in batch.owed else rows.dtype
                operations = self._arithmetic(field, arriving, rows.shape[1:]).operations
                batch.owed = {**batch.owed, field: [*batch.owed.get(field, ()), *operations]}
            else:
                others.append(field)
        if others:
            self._run(batch, draws, others)
