"""`headrace inspect`: what data holds, a check of every sample, and a picture of one augmented batch."""

import argparse
import math
import os
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from headrace.pipeline import Pipeline, Stage
from headrace.stages import Loader

from ._fields import Data
from ._ranks import by_first_rank
from ._reading import Array, Reader, Source, in_blocks, is_pixels, readable, type_name
from ._terminal import printable, say
from ._training import Pictures, find_recipe, measure_pictures

_MOST_LINES = 50
_MOST_THREADS = 8
#: The layout of the picture.
_IMAGES = 24
_COLUMNS = 6
#: Smaller images are drawn with each pixel repeated.
_SMALLEST_TILE = 112
_GAP = 6
_CAPTION_HEIGHT = 16


def inspect(options: argparse.Namespace) -> None:
    source = Source(options.data, dict(options.option))
    # Each array or column keeps its name. Without --samples, all are opened.
    names = ",".join(filter(None, [options.samples, options.labels, options.responses])).split(",")
    reader = source.open(None if options.samples is None else {name: name for name in names})
    say(f"{source.title}: {len(reader):,} samples")
    _show_layout(reader)
    labels = options.labels or ("labels" if "labels" in reader.fields else None)
    if labels is not None:
        _show_classes(labels, source.open({labels: labels}))
    # The check comes first, because a bad sample may stop the picture.
    if options.check:
        by_first_rank(lambda: _check(reader))
    if options.picture is not None:
        fields = {"samples": _image_field(source.title, reader), **({"labels": labels} if labels else {})}
        # A damaged image is named in the log, and need not cost the picture.
        _save_picture(Data(source, fields, skip_bad=len(reader)), options)


def _show_layout(reader: Reader) -> None:
    rows = [(name, _shape(field.shape), _type(field)) for name, field in reader.fields.items()]
    _table(("Field", "Shape", "Type"), rows, "fields")
    if any(None in field.shape for field in reader.fields.values()):
        say("(? is a length that may differ between samples)")
    say()
    if reader.chunks is None or not len(reader):
        say("Chunks: none; each sample is read by itself")
        return
    sizes = np.diff(reader.chunks, append=len(reader))
    low, high = sizes.min(), sizes.max()
    say(f"Chunks: {len(sizes):,}, of {f'{low:,} to ' if low < high else ''}{high:,} samples")


def _show_classes(name: str, reader: Reader) -> None:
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
        (_class_name(field, label), f"{count:,}", f"{count / max(1, len(reader)):.1%}")
        for label, count in sorted(counts.items())
    ]
    _table((f"Class in {name!r}", "Samples", "Share"), lines, "classes")
    if len(lines) > _MOST_LINES:
        fewest, most = min(counts.values()), max(counts.values())
        say(f"Each of the {len(lines):,} classes has {fewest:,} to {most:,} samples.")
    if missing := len(reader) - counts.total():
        say(f"Samples whose label is missing or unreadable: {missing:,}")


def _class_name(field: Any, label: Any) -> str:
    return str(field.classes[label] if field.classes else label)


def _shape(shape: tuple[int | None, ...]) -> str:
    return "(" + ", ".join("?" if length is None else str(length) for length in shape) + ")"


def _type(field: Any) -> str:
    name = type_name(field)
    return name if field.classes is None else f"{name}, {len(field.classes):,} classes"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], things: str) -> None:
    cells = [[printable(cell) for cell in row] for row in [header, *rows[:_MOST_LINES]]]
    widths = [min(40, max(map(len, column))) for column in zip(*cells, strict=True)]
    say()
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if len(rows) > _MOST_LINES:
        say(f"and {len(rows) - _MOST_LINES:,} more {things}")


class _Findings(NamedTuple):
    samples: int
    failures: dict[int, str]
    #: For each field, the samples with NaN or infinity.
    not_finite: dict[str, list[int]]


def _check(reader: Reader) -> None:
    """Print a line for each sample that fails, and raise at the end if any did."""
    failed, first = 0, dict[str, int]()
    counts: Counter[str] = Counter()
    examine = Stage(partial(_examine, reader), name="check", workers=min(_MOST_THREADS, os.cpu_count() or 1))
    say()
    with tqdm(total=len(reader), desc="Checking", unit=" samples", leave=False, disable=None) as bar:
        for findings in Pipeline(in_blocks(reader), examine):
            for row, reason in findings.failures.items():
                bar.clear()
                say(f"sample {row}: {reason}")
            failed += len(findings.failures)
            for name, rows in findings.not_finite.items():
                first.setdefault(name, rows[0])
                counts[name] += len(rows)
            bar.update(findings.samples)
    for name, count in counts.items():
        say(f"Samples with NaN or infinity in {name!r}: {count:,}, the first being sample {first[name]}")
    if failed:
        raise ValueError(
            f"{failed:,} of {len(reader):,} samples cannot be read. "
            f"Repair or remove them, or train with --skip-bad {failed}."
        )
    say(f"All {len(reader):,} samples can be read.")


def _examine(reader: Reader, block: Array) -> _Findings:
    findings = _Findings(len(block), {}, {})

    def failed(row: int, error: Exception) -> None:
        findings.failures[row] = str(error)

    for rows, columns in readable(reader, block, failed):
        for name, column in columns.items():
            if reader.fields[name].dtype.kind in "fc" and (bad := rows[~_finite(column)].tolist()):
                findings.not_finite.setdefault(name, []).extend(bad)
    return findings


def _finite(column: Array | list[Array]) -> Array:
    if isinstance(column, list):
        return np.array([row is not None and np.isfinite(row).all() for row in column])
    return np.asarray(np.isfinite(column).all(axis=tuple(range(1, column.ndim))))


def _save_picture(data: Data, options: argparse.Namespace) -> None:
    """One batch, augmented as `headrace train --model resnet18` does it."""
    everything, recipe = np.ones(len(data.reader), bool), find_recipe("resnet18")
    augment = options.responses is None
    pictures = Pictures(measure_pictures(data, everything, recipe, options.image_size, augment=augment))
    steps = pictures.geometry(data, training=True)
    with Loader(data.reader, _IMAGES, transforms=steps, store=None, skip_bad=data.skip_bad) as loader:
        batch = next(iter(loader))
    captions = [f"#{index}" for index in batch.indices]
    if (field := data.reader.fields.get("labels")) is not None and field.shape == ():
        labelled = zip(captions, batch["labels"].tolist(), strict=True)
        captions = [f"{caption}  {_class_name(field, label)}" for caption, label in labelled]
    by_first_rank(lambda: _draw(batch["samples"].numpy(), captions, options.picture))
    say()
    say(f"Saved {len(captions)} augmented images of shape {pictures.shape} to {options.picture}")


def _image_field(title: str, reader: Reader) -> str:
    found: list[str] = [name for name, field in reader.fields.items() if is_pixels(field)]
    if not found:
        raise ValueError(
            f"{title} holds no images of uint8 to draw. Leave out --picture, or read image files of "
            "other types with --option images=rgb."
        )
    if len(found) > 1 and "samples" not in found:
        raise ValueError(f"{title} has images in {', '.join(map(repr, found))}. Choose one with --samples.")
    return "samples" if "samples" in found else found[0]


def _draw(images: Array, captions: Sequence[str], path: Path) -> None:
    try:
        from PIL import Image, ImageDraw
    except ModuleNotFoundError:
        raise ValueError(
            "--picture needs Pillow, which is not installed. In Headrace's folder, run: "
            'pip install ".[images]"'
        ) from None
    zoom = math.ceil(_SMALLEST_TILE / max(images.shape[2:]))
    height, width = (side * zoom for side in images.shape[2:])
    across, down = width + _GAP, height + _CAPTION_HEIGHT + _GAP
    size = (min(len(images), _COLUMNS) * across + _GAP, math.ceil(len(images) / _COLUMNS) * down + _GAP)
    sheet = Image.new("RGB", size, "white")
    for place, (image, caption) in enumerate(zip(images, captions, strict=True)):
        # Each is drawn on a tile of its own, which cuts a long caption short.
        tile = Image.new("RGB", (width, height + _CAPTION_HEIGHT), "white")
        pixels = image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0]
        tile.paste(Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1)))
        # Pillow's own font has only ASCII.
        text = printable(caption).encode("ascii", "backslashreplace").decode()
        ImageDraw.Draw(tile).text((0, height + 2), text, fill="black")
        sheet.paste(tile, (_GAP + place % _COLUMNS * across, _GAP + place // _COLUMNS * down))
    sheet.save(path, "PNG")
