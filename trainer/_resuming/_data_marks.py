"""Telling a run's training data from other data of its length, by what it holds and not by where it lies."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...stages import Loader
from ...stages._internal import (
    UNSEEDED_SPLIT,
    Field,
    Reader,
    chosen_rows,
    core_of,
    fields_of,
    image_fields,
    leaves,
)

Marks = dict[str, Any]

_SAMPLES = 5
_MOST_NUMBERS = 2**16
#: Storage that is slower than this is left to the loader, which can say what stalls.
_SECONDS_TO_READ = 20.0
#: Numbers that a script computes are rounded otherwise on another CPU, and JPEG decoders differ a little.
_FLOAT_TOLERANCE, _IMAGE_TOLERANCE = 1e-4, 2e-2


def marks_of(loader: Loader) -> Marks | None:
    """A user's reader is not read, since it may be random or count its reads. Nor is a stream."""
    core = core_of(loader)
    reader = core.reader
    if core.steps is None:
        return None
    if not all(isinstance(leaf, Reader) for leaf in leaves(reader)):
        return {"rows": chosen_rows(reader)}
    samples = np.unique(np.linspace(0, len(reader) - 1, _SAMPLES).astype(np.int64))
    fields = {name: _describe(field) for name, field in (fields_of(reader) or {}).items()}
    # An unreadable sample is left out: the loader names it, and repairing it must not prevent a resume.
    images, rows = image_fields(reader), core.read_singly(samples.tolist(), _SECONDS_TO_READ)
    values = {
        str(sample): {name: _mark(column[0], name in images) for name, column in row.items()}
        for sample, row in rows.items()
    }
    return {"fields": fields, "values": values}


def data_differences(here: Mapping[str, Any], there: Mapping[str, Any]) -> Iterator[str]:
    if "rows" in here and "rows" in there and here["rows"] != there["rows"]:
        yield (
            "the training data is another choice of its reader's samples (by another seed or fraction, or "
            f"because {UNSEEDED_SPLIT})"
        )
    if "fields" not in here or "fields" not in there:
        return
    for name in here["fields"] | there["fields"]:
        now, then = (marks["fields"].get(name, "absent") for marks in (here, there))
        if now != then:
            yield f"the training data's field {name!r} is {now} here but {then} in the checkpoint"
    if here["fields"] == there["fields"]:
        changed = [
            (sample, name)
            for sample, values in here["values"].items()
            for name, mark in values.items()
            if not _alike(mark, there["values"].get(sample, {}).get(name))
        ]
        if changed:
            yield "the training data differs: its sample {} has other values of {!r}".format(*changed[0])


def _describe(field: Field) -> str:
    return f"{field.dtype.name if field.dtype.kind in 'biufc' else 'text or objects'} of shape {field.shape}"


def _mark(value: Any, is_image: bool) -> list[float] | None:
    """A number that depends on the value, and how far it may be off. None where there is no telling."""
    if isinstance(value, str | bytes):
        return [zlib.crc32(value.encode(errors="replace") if isinstance(value, str) else value), 0]
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        return None
    numbers = np.asarray(value).flat[:: value.size // _MOST_NUMBERS + 1]
    if value.dtype.kind != "f" and not is_image:
        return [zlib.crc32(numbers.astype("<i8").data), 0]
    numbers = np.nan_to_num(numbers.astype(np.float64), posinf=0, neginf=0)
    # Or a huge fill value would drown the rest.
    numbers = numbers if is_image else np.arcsinh(numbers)
    weights = np.cos(np.arange(len(numbers), dtype=np.float64) ** 2)
    tolerance = _IMAGE_TOLERANCE if is_image else _FLOAT_TOLERANCE
    return [float((numbers * weights).sum()), tolerance * math.sqrt(np.square(numbers).sum())]


def _alike(one: list[float] | None, other: list[float] | None) -> bool:
    return one is None or other is None or abs(one[0] - other[0]) <= max(one[1], other[1])
