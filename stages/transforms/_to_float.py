"""Conversion to float32."""

from collections.abc import Sequence

import numpy as np

from .._data._arithmetic import Operation
from .._data._columns import Array
from ._elementwise import Elementwise


class ToFloat(Elementwise):
    """Convert to float32. uint8 and uint16 are scaled to 0..1; all other types keep their values."""

    def __init__(self, *, fields: str | Sequence[str] = "samples") -> None:
        super().__init__(fields)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        if rows.dtype.kind == "c":
            raise TypeError(
                f"field {field!r} is {rows.dtype}, and float32 would lose its imaginary part. "
                "Take its magnitude or its parts in an earlier transform."
            )
        floats = rows.astype(np.float32, copy=False)
        if white := full_scale(rows):
            floats /= np.float32(white)
        return floats

    def _operations(self, field: str, rows: Array, *, converted: bool) -> list[Operation]:
        return [] if converted else [Operation.of("div_", 255)]


def full_scale(rows: Array) -> int | None:
    """The value that becomes 1, for the types that hold pixels."""
    return 256**rows.itemsize - 1 if rows.dtype.kind == "u" and rows.itemsize <= 2 else None
