"""What a data set holds: its fields, its chunks and its classes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._reading import Reader, in_blocks, readable
from .._terminal import printable, say

_MOST_LINES = 50


def show_fields(reader: Reader) -> None:
    rows = [(name, _shape(field.shape), _type(field)) for name, field in reader.fields.items()]
    _table(("Field", "Shape", "Type"), rows, "fields")
    if any(None in field.shape for field in reader.fields.values()):
        say("(? is a length that may differ between samples)")


def show_chunks(reader: Reader) -> None:
    say()
    if reader.chunks is None or not len(reader):
        say("Chunks: none; each sample is read by itself")
        return
    sizes = np.diff(reader.chunks, append=len(reader))
    low, high = sizes.min(), sizes.max()
    say(f"Chunks: {len(sizes):,}, of {f'{low:,} to ' if low < high else ''}{high:,} samples")


def show_classes(name: str, reader: Reader) -> None:
    """Count the values of `reader`'s only field, `name`."""
    field = reader.fields[name]
    if any(length != 1 for length in field.shape) or field.dtype.kind not in "biufSUT":
        say(f"Classes: not counted, since {name!r} is not one class for each sample")
        return
    counts: Counter[Any] = Counter(dict.fromkeys(range(len(field.classes or ())), 0))
    for block in in_blocks(reader):
        for _, columns in readable(reader, block, lambda row, error: None):
            # NaN alone differs from itself.
            counts.update(x for x in np.ravel(columns[name]).tolist() if x == x and x not in (None, ""))
    lines = [
        (
            field.classes[label] if field.classes else str(label),
            f"{count:,}",
            f"{count / max(1, len(reader)):.1%}",
        )
        for label, count in sorted(counts.items())
    ]
    _table((f"Class in {name!r}", "Samples", "Share"), lines, "classes")
    if len(lines) > _MOST_LINES:
        fewest, most = min(counts.values()), max(counts.values())
        say(f"Each of the {len(lines):,} classes has {fewest:,} to {most:,} samples.")
    if missing := len(reader) - counts.total():
        say(f"Samples whose label is missing or unreadable: {missing:,}")


def _shape(shape: tuple[int | None, ...]) -> str:
    return "(" + ", ".join("?" if length is None else str(length) for length in shape) + ")"


def _type(field: Any) -> str:
    name = "text" if field.dtype.kind in "SUT" else str(field.dtype)
    return name if field.classes is None else f"{name}, {len(field.classes):,} classes"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], things: str) -> None:
    cells = [[printable(cell) for cell in row] for row in [header, *rows[:_MOST_LINES]]]
    widths = [min(40, max(map(len, column))) for column in zip(*cells, strict=True)]
    say()
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if len(rows) > _MOST_LINES:
        say(f"and {len(rows) - _MOST_LINES:,} more {things}")
