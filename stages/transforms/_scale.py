"""Multiplying by a constant, and standardising each sample by itself."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from .._data._arithmetic import Operation
from .._data._columns import Array
from ._blocks import blocks
from ._elementwise import Elementwise
from ._transform import Transform


class Scale(Elementwise):
    """Multiply by `factor`. Integers become float32 of the same values first."""

    def __init__(self, factor: float, *, fields: str | Sequence[str] = "samples") -> None:
        if not (isinstance(factor, Real) and math.isfinite(factor)):
            raise ValueError(f"factor={factor!r} is not a finite number. To change a size, use Resize.")
        self.factor: float = float(factor)
        super().__init__(fields)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        floats: Array = rows.astype(np.float32) if rows.dtype.kind in "biu" else rows
        floats *= np.promote_types(floats.dtype, np.float32).type(self.factor)
        return floats

    def _operations(self, field: str, rows: Array, *, converted: bool) -> list[Operation]:
        return [Operation.of("mul_", self.factor)]


class SampleNormalize(Transform):
    """Give each sample mean 0 and standard deviation 1 over all its values. Integers become float32.

    A constant sample becomes zeros.
    """

    def __init__(self, *, fields: str | Sequence[str] = "samples") -> None:
        super().__init__(fields)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        if rows.ndim < 2 or math.prod(rows.shape[1:]) < 2 or rows.dtype.kind == "c":
            raise ValueError(
                f"field {field!r} has {rows.dtype} samples of shape {rows.shape[1:]}, and a sample needs "
                "several real values to be normalised by itself. Use Normalize, or choose another field."
            )
        flat = rows.reshape(len(rows), -1)
        result = flat if rows.dtype.kind == "f" else np.empty(flat.shape, np.float32)
        for block in blocks(flat):
            values = flat[block].astype(np.float64)
            # This makes a constant sample exactly 0. Its mean alone would leave rounding errors to scale up.
            values -= values[:, :1].copy()
            values -= values.mean(axis=1, keepdims=True)
            deviation = np.sqrt(np.square(values).mean(axis=1, keepdims=True))
            values /= np.where(deviation == 0, 1, deviation)
            result[block] = values
        return result.reshape(rows.shape)
