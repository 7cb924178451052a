"""The parts of the data, and the passes over it that come before training."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.stages import open_data, split

from .._fields import Data
from .._reading import Array, Reader, in_blocks, readable


def split_off(reader: Reader, validation: float) -> dict[str, Reader]:
    """The `train` and `validation` parts. They ignore --seed, so that all seeds are scored alike."""
    if not validation:
        return {"train": reader}
    if validation * len(reader) < 1:
        raise ValueError(
            f"--validation {validation} of {len(reader):,} samples is less than one sample. "
            "Give a larger fraction, or 0 for no validation."
        )
    return dict(split(reader, validation=validation))


def training_rows(count: int, validation: float) -> Array:
    """Whether each of `count` samples is in the `train` part."""
    part = split_off(open_data({"row": np.arange(count)}), validation)["train"]
    chosen = np.zeros(count, bool)
    chosen[part.read(np.arange(len(part)))["row"]] = True
    return chosen


def numeric_shape(data: Data, field: str) -> tuple[int, ...]:
    """The shape of one sample of a field that must hold real numbers."""
    described = data.reader.fields[field]
    if described.dtype.kind not in "biuf" or None in described.shape or 0 in described.shape:
        for_images = (
            " Image files of one size get one shape from headrace convert, and --option images=rgb reads "
            "any as 8-bit pictures."
        )
        raise ValueError(
            f"{data.name(field)} holds {described.dtype} of shape {described.shape}, but the model needs "
            f"real numbers of one shape. Name others with --{field}, or write a training script."
            + (for_images if described.shape[-2:] == (None, None) else "")
        )
    return tuple(described.shape)


def blocks(data: Data, field: str) -> Iterator[tuple[Array, Array]]:
    """The row numbers and values of a field, in stored order, in bounded pieces. Floats must be finite."""
    # A target is read without the cost of the samples.
    reader = data.reader if field == "samples" else data.source.open({field: data.names[field]})
    tolerate = _tolerance(data, len(reader))
    for block in in_blocks(reader):
        for rows, columns in readable(reader, block, tolerate):
            values = np.asarray(columns[field])
            if values.dtype.kind == "f":
                _refuse_gaps(data, field, rows, values.reshape(len(rows), -1))
            yield rows, values


def check_finite(data: Data, field: str) -> None:
    for _ in blocks(data, field):
        pass


def _refuse_gaps(data: Data, field: str, rows: Array, values: Array) -> None:
    if not (finite := np.isfinite(values)).all():
        row, place = np.argwhere(~finite)[0].tolist()
        fault = "has a missing value (NaN)" if np.isnan(values[row, place]) else "is infinite"
        raise ValueError(
            f"sample {rows[row]} of {data.column(field, place)} "
            f"(row {rows[row] + 1:,} of the data, counted from 1) {fault}, which would make the "
            f"loss NaN. Fill it in, remove the row, or choose other columns with --{field}."
        )


def some_samples(data: Data, rows: Array, count: int) -> Iterator[dict[str, Any]]:
    """Up to `count` samples, spread evenly over `rows`. One at a time, since images may be large."""
    chosen = np.unique(rows[np.linspace(0, len(rows) - 1, count).astype(np.int64)])
    tolerate = _tolerance(data, len(chosen))
    for row in chosen[:, None]:
        for _, columns in readable(data.reader, row, tolerate):
            yield {name: column[0] for name, column in columns.items()}


def _tolerance(data: Data, tried: int) -> Callable[[int, Exception], None]:
    """Passes over as many bad samples as the loader will, which names them in the log, but not over all."""
    bad = []

    def tolerate(row: int, error: Exception) -> None:
        bad.append(row)
        if len(bad) > data.skip_bad:
            remedy = (
                "raise --skip-bad" if data.skip_bad else "pass --skip-bad N to leave out up to N such samples"
            )
            raise ValueError(
                f"sample {row}: {str(error).rstrip('.')}. Repair or remove it, or {remedy}."
            ) from error
        if len(bad) == tried:
            raise ValueError(
                f"none of {tried:,} samples tried in {data.title} can be read: {error}"
            ) from error

    return tolerate


def fingerprint(data: Data) -> str:
    """The length and a checksum of a few samples, which tell data sets apart wherever they are stored."""
    count, checksum = len(data.reader), 0
    for sample in some_samples(data, np.linspace(0, count - 1, 16).astype(np.int64), 16):
        for value in sample.values():
            checksum = zlib.crc32(np.asarray(value).tobytes(), checksum)
    return f"{count:,} samples with checksum {checksum:08x}"


class Scaling(NamedTuple):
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
    for rows, block in blocks(data, field):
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
