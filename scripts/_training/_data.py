"""Opens the data as the fields `samples` and either `labels` or `responses`."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any

import numpy as np

from headrace.stages import open_data, split

from .._reading import Array, Names, Reader, in_blocks, open_named, readable
from .._terminal import say

_NAMES_SHOWN = 40
_TARGETS = ("labels", "responses")


@dataclass(frozen=True)
class Data:
    """A data set, and the arrays or columns that make up each of its fields."""

    title: str
    source: Any
    names: Names
    #: The format's options.
    options: Mapping[str, Any]
    skip_bad: int = 0

    @property
    def target(self) -> str:
        return "labels" if "labels" in self.names else "responses"

    @cached_property
    def reader(self) -> Reader:
        reader = open_named(self.source, self.names, self.options)
        if not len(reader):
            raise ValueError(f"{self.title} holds no samples. Check how it was written.")
        return reader

    @cached_property
    def target_reader(self) -> Reader:
        """Reads the target without the cost of the samples."""
        return open_named(self.source, {self.target: self.names[self.target]}, self.options)

    def name(self, field: str) -> str:
        """A field as the user knows it, for messages."""
        names = self.names[field]
        if not isinstance(names, str) and len(names) > 3:
            return f"{len(names):,} columns from {names[0]!r} to {names[-1]!r} in {self.title}"
        return f"{names if isinstance(names, str) else ','.join(names)!r} in {self.title}"

    def column(self, field: str, place: int) -> str:
        """The array or column that gives the value at `place` in a flattened sample, for messages."""
        name = self.names[field]
        if not isinstance(name, str):
            name = name[bisect_right(self.reader.slice_points(field), place) - 1]
        return f"{name!r} in {self.title}"


def choose_data(
    path: str | None,
    samples: str | None,
    labels: str | None,
    responses: str | None,
    options: Mapping[str, Any],
    skip_bad: int,
) -> Data:
    """The data at `path`, with the names that were not given filled in where there is only one choice."""
    title, source = ("digits", _digits()) if path is None else (path, path)
    target, wanted = ("responses", responses) if responses is not None else ("labels", labels)
    survey = None
    if samples is None or wanted is None:
        try:
            # Kept until the data is open, so that the two share what is cached, such as a tar's index.
            survey = _survey(source, options)
        except ValueError:
            if samples is None or len(found := named_targets(source, options)) != 1:
                raise
            target = wanted = found[0]
    if survey is None:
        # The file's other arrays may be of any length, so they are left unopened.
        inputs, outputs = str(samples).split(","), str(wanted).split(",")
    else:
        fields = survey.fields
        if wanted is None:
            target = wanted = _obvious_target(title, fields)
        outputs = _known(title, fields, wanted)
        inputs = (
            _obvious_inputs(title, fields, outputs) if samples is None else _known(title, fields, samples)
        )
    if target == "labels" and len(outputs) > 1:
        raise ValueError(f"--labels names {len(outputs)} arrays, but a sample has one class. Name one.")
    if both := [name for name in inputs if name in outputs]:
        raise ValueError(
            f"{both[0]!r} is both an input and the target, so the model would be given the answer. "
            "Leave it out of --samples."
        )
    names = {"samples": inputs, target: outputs}
    chosen = {field: each if len(each) > 1 else each[0] for field, each in names.items()}
    data = Data(title, source, chosen, options, skip_bad)
    _ = data.reader
    return data


def named_targets(source: Any, options: Mapping[str, Any]) -> list[str]:
    """Which of `labels` and `responses` the data has, whatever is wrong with its other arrays."""
    with suppress(ValueError):
        fields = open_named(source, None, options).fields
        return [name for name in _TARGETS if name in fields]
    found = []
    for name in _TARGETS:
        with suppress(ValueError):
            found += open_named(source, {name: name}, options).fields
    return found


def _survey(source: Any, options: Mapping[str, Any]) -> Reader:
    """All arrays or columns. One with a fault is not passed over, since it may be meant as an input."""
    try:
        return open_named(source, None, options)
    except ValueError as error:
        if ", column " not in str(error):
            raise
        raise ValueError(f"{error} To do without that column, name the inputs with --samples.") from error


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


def blocks(data: Data, field: str) -> Iterator[tuple[Array, Array]]:
    """The row numbers and values of a field, in stored order, in pieces of bounded size."""
    reader = data.reader if field == "samples" else data.target_reader
    tolerate = _tolerance(data, len(reader))
    for block in in_blocks(reader):
        for rows, columns in readable(reader, block, tolerate):
            yield rows, np.asarray(columns[field])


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


def numeric_shape(data: Data, field: str) -> tuple[int, ...]:
    """The shape of one sample of a field that must hold real numbers."""
    described = data.reader.fields[field]
    if described.dtype.kind not in "biuf" or None in described.shape or 0 in described.shape:
        raise ValueError(
            f"{data.name(field)} holds {described.dtype} of shape {described.shape}, but the model needs "
            f"real numbers of one shape. Name others with --{field}, or write a training script."
        )
    return tuple(described.shape)


def fingerprint(data: Data) -> str:
    """The length and a checksum of a few samples, which tell data sets apart wherever they are stored."""
    count, checksum = len(data.reader), 0
    for sample in some_samples(data, np.linspace(0, count - 1, 16).astype(np.int64), 16):
        for value in sample.values():
            checksum = zlib.crc32(np.asarray(value).tobytes(), checksum)
    return f"{count:,} samples with checksum {checksum:08x}"


def _digits() -> dict[str, Array]:
    with (resources.files(__package__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        pixels = np.rint(arrays["samples"] * (255 / 16)).astype(np.uint8)
        return {"samples": pixels, "labels": arrays["labels"]}


def _known(title: str, fields: Mapping[str, Any], text: str) -> list[str]:
    names = [text] if text in fields else text.split(",")
    for name in names:
        if name not in fields:
            raise ValueError(f"{title} has no {name!r}. It holds {_listing(fields)}.")
    return names


def _obvious_target(title: str, fields: Mapping[str, Any]) -> str:
    found = [name for name in _TARGETS if name in fields]
    if len(found) == 1:
        return found[0]
    if len(fields) == 1:
        raise ValueError(
            f"{title} holds only {_listing(fields)}, so there is nothing to predict. "
            "Save the inputs and their targets together, as in an .npz file or a Zarr group."
        )
    raise ValueError(
        f"{title} holds {_listing(fields)}, and it is not clear which to predict. "
        "Name it with --labels (classes) or --responses (numbers)."
    )


def _obvious_inputs(title: str, fields: Mapping[str, Any], outputs: list[str]) -> list[str]:
    others = [name for name in fields if name not in outputs]
    if "samples" in others:
        return ["samples"]
    if len(others) == 1:
        return others
    numeric = [name for name in others if fields[name].dtype.kind in "biuf" and fields[name].classes is None]
    if len(numeric) == 1 or (numeric and all(fields[name].shape == () for name in numeric)):
        if text := [repr(name) for name in others if name not in numeric]:
            more = f" and {len(text) - _NAMES_SHOWN:,} more" if len(text) > _NAMES_SHOWN else ""
            say(f"Left out, because they do not hold numbers: {', '.join(text[:_NAMES_SHOWN])}{more}")
        return numeric
    raise ValueError(
        f"{title} holds {_listing(fields)}, and it is not clear which are the inputs. "
        "Name them with --samples, with commas between several."
    )


def _listing(fields: Mapping[str, Any]) -> str:
    shown = [f"{name!r} ({field.dtype}, shape {field.shape})" for name, field in fields.items()]
    hidden = len(shown) - _NAMES_SHOWN
    return ", ".join(shown[:_NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
