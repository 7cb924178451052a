"""Standardising each channel."""

from collections.abc import Sequence

import numpy as np

from .._data._arithmetic import Operation
from .._data._columns import Array
from ._elementwise import Elementwise
from ._planes import refuse_channels_last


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
        fields: str | Sequence[str] = "samples",
    ) -> None:
        self.mean = _per_channel("mean", mean)
        self.std = _per_channel("std", std)
        self.axis = axis
        super().__init__(fields)
        if 0 in self.std:
            raise ValueError(f"std={std!r} would divide by zero. Use 1 for a channel that is constant.")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(
                f"mean has {len(self.mean)} values and std has {len(self.std)}. "
                "Give each one value per channel, or one for all."
            )

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        if rows.dtype.kind in "biu":
            raise TypeError(
                f"field {field!r} is {rows.dtype}, which cannot hold normalised values. "
                "Put ToFloat() before Normalize."
            )
        mean, std = self._shaped_for(field, rows)
        precision = np.promote_types(rows.dtype, np.float32)
        rows -= mean.astype(precision)
        rows /= std.astype(precision)
        return rows

    def _operations(self, field: str, rows: Array, *, converted: bool) -> list[Operation] | None:
        if not converted:
            return None
        mean, std = self._shaped_for(field, rows)
        return [Operation.of("sub_", mean), Operation.of("div_", std)]

    def _shaped_for(self, field: str, rows: Array) -> tuple[Array, Array]:
        """The mean and deviation in float64, shaped to broadcast over `rows`."""
        shape = rows.shape[1:]
        channels = max(len(self.mean), len(self.std))
        axis = self.axis + len(shape) * (self.axis < 0)
        if channels > 1 and (axis < 0 or shape[axis : axis + 1] != (channels,)):
            refuse_channels_last(field, shape)
            raise ValueError(
                f"Normalize has values for {channels} channels, but field {field!r} has samples of shape "
                f"{shape}, whose axis {self.axis} is the channel. Give one value per channel, or one for all."
            )
        along_channels = (-1, *[1] * (len(shape) - 1 - axis) * (channels > 1))
        return np.array(self.mean).reshape(along_channels), np.array(self.std).reshape(along_channels)


def _per_channel(name: str, given: float | Sequence[float]) -> tuple[float, ...]:
    values = np.atleast_1d(np.asarray(given).squeeze())
    if values.ndim > 1 or not values.size or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
        raise ValueError(f"{name}={given!r} cannot normalise. Give a finite number, or one per channel.")
    return tuple(values.astype(np.float64).tolist())
