"""Opens the data as the fields `samples` and either `labels` or `responses`."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.stages import open_data, split

Array: TypeAlias = NDArray[Any]
#: Whatever `open_data` returns.
Reader: TypeAlias = Any

_BLOCK_VALUES = 2**22
_NAMES_SHOWN = 40


@dataclass(frozen=True)
class Data:
    """A data set, and the arrays or columns that make up each of its fields."""

    title: str
    source: Any
    names: Mapping[str, str | list[str]]

    @property
    def target(self) -> str:
        return "labels" if "labels" in self.names else "responses"

    @cached_property
    def reader(self) -> Reader:
        reader = _open(self.source, self.names)
        if not len(reader):
            raise ValueError(f"{self.title} holds no samples. Check how it was written.")
        return reader

    @cached_property
    def target_reader(self) -> Reader:
        """Reads the target without the cost of the samples."""
        return _open(self.source, {self.target: self.names[self.target]})

    def name(self, field: str) -> str:
        """A field as the user knows it, for messages."""
        names = self.names[field]
        return f"{names if isinstance(names, str) else ','.join(names)!r} in {self.title}"


def choose_data(path: str | None, samples: str | None, labels: str | None, responses: str | None) -> Data:
    """The data at `path`, with the names that were not given filled in where there is only one choice."""
    title, source = ("digits", _digits()) if path is None else (path, path)
    target, wanted = ("responses", responses) if responses is not None else ("labels", labels)
    if samples is not None and wanted is not None:
        # The file's other arrays may be of any length, so they are left unopened.
        inputs, outputs = samples.split(","), wanted.split(",")
    else:
        fields = _open(source).fields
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
    return Data(title, source, {field: each if len(each) > 1 else each[0] for field, each in names.items()})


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
    size = max(1, _BLOCK_VALUES // max(1, math.prod(length or 1 for length in reader.fields[field].shape)))
    for start in range(0, len(reader), size):
        rows = np.arange(start, min(start + size, len(reader)))
        yield rows, np.asarray(reader.read(rows)[field])


def numeric_shape(data: Data, field: str) -> tuple[int, ...]:
    """The shape of one sample of a field that must hold real numbers."""
    described = data.reader.fields[field]
    if described.dtype.kind not in "biuf" or None in described.shape or 0 in described.shape:
        raise ValueError(
            f"{data.name(field)} holds {described.dtype} of shape {described.shape}, but the model needs "
            f"real numbers of one shape. Name others with --{field}, or write a training script."
        )
    return tuple(described.shape)


def fingerprint(reader: Reader) -> str:
    """The length and a checksum of a few samples, which tell data sets apart wherever they are stored."""
    rows = np.linspace(0, len(reader) - 1, 16).astype(np.int64)
    values = b"".join(np.asarray(column).tobytes() for column in reader.read(rows).values())
    return f"{len(reader):,} samples with checksum {zlib.crc32(values):08x}"


def _digits() -> dict[str, Array]:
    with (resources.files(__package__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        pixels = np.rint(arrays["samples"] * (255 / 16)).astype(np.uint8)
        return {"samples": pixels, "labels": arrays["labels"]}


def _open(source: Any, names: Mapping[str, str | list[str]] | None = None) -> Reader:
    try:
        return open_data(source, fields=names)
    except (TypeError, ValueError) as error:  # a TypeError is for text that was to be packed with numbers
        hint = " On the command line, name them with --samples and --labels or --responses."
        raise ValueError(f"{error}{hint if 'field' in str(error) else ''}") from error


def _known(title: str, fields: Mapping[str, Any], text: str) -> list[str]:
    names = [text] if text in fields else text.split(",")
    for name in names:
        if name not in fields:
            raise ValueError(f"{title} has no {name!r}. It holds {_listing(fields)}.")
    return names


def _obvious_target(title: str, fields: Mapping[str, Any]) -> str:
    found = [name for name in ("labels", "responses") if name in fields]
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
    is_table = all(fields[name].shape == () for name in others)
    if len(others) == 1 or (others and is_table):
        return others
    raise ValueError(
        f"{title} holds {_listing(fields)}, and it is not clear which are the inputs. "
        "Name them with --samples, with commas between several."
    )


def _listing(fields: Mapping[str, Any]) -> str:
    shown = [f"{name!r} ({field.dtype}, shape {field.shape})" for name, field in fields.items()]
    hidden = len(shown) - _NAMES_SHOWN
    return ", ".join(shown[:_NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
