"""Converting, scaling and standardising values."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._data._arithmetic import Operation
from .._data._columns import Array
from ._arguments import Fields
from ._elementwise import FLOAT32, Arithmetic, Elementwise
from ._geometry import refuse_channels_last
from ._transform import RowWise, blocks, white_of


class ToFloat(Elementwise):
    """Convert to float32. uint8 and uint16 are scaled to 0..1; all other types keep their values."""

    def _arithmetic(self, field: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Arithmetic:
        if dtype.kind == "c":
            raise TypeError(
                f"field {field!r} is {dtype}, and float32 would lose its imaginary part. "
                "Take its magnitude or its parts in an earlier transform."
            )
        white = white_of(dtype)
        return Arithmetic(FLOAT32, [Operation.of("div_", white)] if white else [])


class Scale(Elementwise):
    """Multiply by `factor`. Integers become float32 of the same values first."""

    def __init__(self, factor: float, *, fields: Fields = "samples") -> None:
        if not (isinstance(factor, Real) and math.isfinite(factor)):
            raise ValueError(f"factor={factor!r} is not a finite number. To change a size, use Resize.")
        self.factor: float = float(factor)
        super().__init__(fields=fields)

    def _arithmetic(self, field: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Arithmetic:
        dtype = FLOAT32 if dtype.kind in "biu" else dtype
        return Arithmetic(dtype, [Operation("mul_", np.array(self.factor, np.promote_types(dtype, FLOAT32)))])


class Normalize(Elementwise):
    """Compute `(x - mean) / std` on floats, per channel: along a sample's `axis`.

    `mean` and `std` each have one value per channel, or one for all.
    """

    def __init__(
        self,
        mean: float | Sequence[float],
        std: float | Sequence[float],
        *,
        axis: int = 0,
        fields: Fields = "samples",
    ) -> None:
        self.mean = _per_channel("mean", mean)
        self.std = _per_channel("std", std)
        self.axis = axis
        super().__init__(fields=fields)
        if 0 in self.std:
            raise ValueError(f"std={std!r} would divide by zero. Use 1 for a channel that is constant.")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(
                f"mean has {len(self.mean)} values and std has {len(self.std)}. "
                "Give each one value per channel, or one for all."
            )

    def _arithmetic(self, field: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Arithmetic:
        if dtype.kind in "biu":
            raise TypeError(
                f"field {field!r} is {dtype}, which cannot hold normalised values. "
                "Put ToFloat() before Normalize."
            )
        mean, std = self._shaped_for(field, shape, np.promote_types(dtype, FLOAT32))
        return Arithmetic(dtype, [Operation("sub_", mean), Operation("div_", std)])

    def _shaped_for(self, field: str, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[Array, Array]:
        """The mean and deviation, shaped to broadcast over samples of `shape`."""
        channels = max(len(self.mean), len(self.std))
        axis = self.axis + len(shape) * (self.axis < 0)
        if channels > 1 and (axis < 0 or shape[axis : axis + 1] != (channels,)):
            refuse_channels_last(field, shape)
            raise ValueError(
                f"Normalize has values for {channels} channels, but field {field!r} has samples of shape "
                f"{shape}, whose axis {self.axis} is the channel. Give one value per channel, or one for all."
            )
        along = (-1, *[1] * (len(shape) - 1 - axis) * (channels > 1))
        return np.array(self.mean, dtype).reshape(along), np.array(self.std, dtype).reshape(along)


def _per_channel(name: str, given: float | Sequence[float]) -> tuple[float, ...]:
    values = np.atleast_1d(np.asarray(given).squeeze())
    if values.ndim > 1 or not values.size or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise ValueError(f"{name}={given!r} cannot normalise. Give a finite number, or one per channel.")
    return tuple(values.astype(np.float64).tolist())


class ToNormalized(Elementwise):
    """`ToFloat` then `Normalize`, with one multiplication in place of two divisions."""

    def __init__(self, to_float: ToFloat, normalize: Normalize) -> None:
        super().__init__(fields=to_float.fields)
        self._to_float, self._normalize = to_float, normalize

    def _arithmetic(self, field: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Arithmetic:
        if (white := white_of(dtype)) is None:
            converted = self._to_float._arithmetic(field, dtype, shape).dtype
            return self._normalize._arithmetic(field, converted, shape)
        mean, std = self._normalize._shaped_for(field, shape, np.float64)
        centre, scale = mean * white, 1 / (std * white)
        return Arithmetic(FLOAT32, [Operation.of("sub_", centre), Operation.of("mul_", scale)])


class SampleNormalize(RowWise):
    """Give each sample mean 0 and standard deviation 1 over all its values. Integers become float32.

    A constant sample becomes zeros.
    """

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
