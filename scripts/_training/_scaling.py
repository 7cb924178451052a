"""Means and standard deviations of the training samples."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._fields import Data
from .._reading import Array
from ._data import blocks


@dataclass(frozen=True)
class Scaling:
    """Standardises each place in a sample."""

    mean: Array
    deviation: Array

    def apply(self, values: Array) -> Array:
        # In double precision, so that a small spread around a large mean, as in timestamps, survives.
        scaled: Array = (values - self.mean) / self.deviation
        return scaled.astype(np.float32)

    def describe(self) -> dict[str, object]:
        return {"mean": self.mean.tolist(), "deviation": self.deviation.tolist()}


def measure(data: Data, field: str, training: Array, *, pooled: tuple[int, ...] = ()) -> Scaling:
    """The scaling of the rows marked in `training`. Places along the `pooled` axes of a sample share one."""
    axes = (0, *(axis + 1 for axis in pooled))
    count, mean, squares = 0, np.zeros(()), np.zeros(())
    for rows, block in finite_blocks(data, field):
        values = block[training[rows]].astype(np.float64)
        if not len(values):
            continue
        # Merging each block's own mean and spread avoids the cancellation in a plain sum of squares.
        shift = values.mean(axes, keepdims=True)[0] - mean
        share = len(values) / (count + len(values))
        squares = squares + len(values) * values.var(axes, keepdims=True)[0] + count * share * shift**2
        mean = mean + share * shift
        count += len(values)
    deviation = np.sqrt(squares / count)
    constant = deviation <= 1e-12 * np.abs(mean)
    return Scaling(np.asarray(mean), np.where(constant, 1.0, deviation))


def check_finite(data: Data, field: str) -> None:
    for _ in finite_blocks(data, field):
        pass


def finite_blocks(data: Data, field: str) -> Iterator[tuple[Array, Array]]:
    for rows, block in blocks(data, field):
        finite = np.isfinite(block).reshape(len(rows), -1)
        if not finite.all():
            row, place = np.argwhere(~finite)[0].tolist()
            value = block[row].reshape(-1)[place]
            raise ValueError(
                f"sample {rows[row]} of {data.column(field, place)} "
                f"(row {rows[row] + 1:,} of the data, counted from 1) "
                f"{'has a missing value (NaN)' if np.isnan(value) else 'is infinite'}, which would make the "
                f"loss NaN. Fill it in, remove the row, or choose other columns with --{field}."
            )
        yield rows, block
