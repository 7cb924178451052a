"""The parts of the data, and the passes over it that come before training."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.stages import open_data, split

from .._fields import Data
from .._reading import Array, Reader, in_blocks, readable, type_name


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
            f"{data.name(field)} holds {type_name(described)} of shape {described.shape}, but the model "
            f"needs real numbers of one shape. Name others with --{field}, or write a training script."
            + (for_images if described.shape[-2:] == (None, None) else "")
        )
    return tuple(described.shape)


def all_blocks(data: Data, reader: Reader) -> Iterator[tuple[Array, dict[str, Any]]]:
    """The row numbers and columns of a reader of `data`, in stored order, in bounded pieces."""
    tolerate = _tolerance(data, len(reader))
    for block in in_blocks(reader):
        yield from readable(reader, block, tolerate)


def blocks(data: Data, field: str, *, gaps: bool = False) -> Iterator[tuple[Array, Array]]:
    """The row numbers and values of a field. Floats must be finite, unless there may be `gaps`."""
    # A target is read without the cost of the samples.
    reader = data.reader if field == "samples" else data.source.open({field: data.names[field]})
    for rows, columns in all_blocks(data, reader):
        values = np.asarray(columns[field])
        if values.dtype.kind == "f" and not gaps:
            flat = values.reshape(len(rows), -1)
            refuse_gaps(data, field, rows, flat, ~np.isfinite(flat))
        yield rows, values


def check_finite(data: Data, field: str) -> None:
    for _ in blocks(data, field):
        pass


def refuse_gaps(data: Data, field: str, rows: Array, values: Array, bad: Array) -> None:
    if bad.any():
        row, place = np.argwhere(bad)[0].tolist()
        fault = "has a missing value (NaN)" if np.isnan(values[row, place]) else "is infinite"
        raise ValueError(
            f"sample {rows[row]} of {data.column(field, place)!r} in {data.title} "
            f"(row {rows[row] + 1:,} of the data, counted from 1) {fault}, which would make the "
            f"results NaN. Fill it in, remove the row, or choose other columns with --{field}."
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
    #: The places that did not vary, in a flattened sample.
    constant: Sequence[int] = ()

    @classmethod
    def saved(cls, record: Mapping[str, Any]) -> "Scaling":
        return cls(np.array(record["mean"], np.float64), np.array(record["deviation"], np.float64))

    def apply(self, values: Array) -> Array:
        # In double precision, so that a small spread around a large mean, as in timestamps, survives.
        scaled: Array = (values - self.mean) / self.deviation
        with np.errstate(over="ignore"):  # infinity is refused where it reaches a result
            return scaled.astype(np.float32)

    def describe(self) -> dict[str, object]:
        return {"mean": self.mean.tolist(), "deviation": self.deviation.tolist()}


def measure(
    data: Data, field: str, training: Array, *, pooled: tuple[int, ...] = (), gaps: bool = False
) -> Scaling:
    """The scaling of the rows marked in `training`. Places along the `pooled` axes of a sample share one."""
    axes = (0, *(axis + 1 for axis in pooled))
    count, mean, squares = np.zeros(()), np.zeros(()), np.zeros(())
    for rows, block in blocks(data, field, gaps=gaps):
        values = block[training[rows]].astype(np.float64)
        present = ~np.isnan(values)
        added = present.sum(axes, keepdims=True)[0]
        own_mean = values.sum(axes, keepdims=True, where=present)[0] / np.maximum(added, 1)
        own_squares = np.square(values - own_mean).sum(axes, keepdims=True, where=present)[0]
        # Merging each block's own mean and spread avoids the cancellation in a plain sum of squares.
        shift, share = own_mean - mean, added / np.maximum(count + added, 1)
        squares = squares + own_squares + count * share * shift**2
        mean, count = mean + share * shift, count + added
    deviation = np.sqrt(squares / np.maximum(count, 1))
    constant = deviation <= 1e-12 * np.abs(mean)
    return Scaling(np.asarray(mean), np.where(constant, 1.0, deviation), np.flatnonzero(constant).tolist())
