"""Opens the data and copies it into a new store."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from headrace.store import world

from .._fields import choose_data, named_targets
from .._reading import Reader, open_named
from .._terminal import say
from ._arrays import ArrayWriter
from ._blocks import blocks
from ._staging import check_free, staged, write_metadata

#: Of the attribute `headrace`, which docs/convert.md describes.
_VERSION = 1
_SHARD_BYTES = 2**26
#: Each field fills one shard in memory, so with many fields the shards shrink.
_ALL_SHARDS_BYTES = 2**28


def convert(options: argparse.Namespace) -> None:
    if world().size > 1:
        raise ValueError("convert runs in one process, on several threads. Start it without mpiexec.")
    check_free(options.out)
    reader = _open(options)
    if not len(reader):
        raise ValueError(f"{options.data} holds no samples, so there is nothing to convert.")
    arrays = _array_names(reader.fields)
    with staged(options.out) as folder:
        _copy(reader, options.size, {name: folder / array for name, array in arrays.items()})
        fields = [_description(reader, name, array) for name, array in arrays.items()]
        attributes = {"headrace": {"version": _VERSION, "fields": fields}}
        write_metadata(folder, {"zarr_format": 3, "node_type": "group", "attributes": attributes})
    size = sum(file.stat().st_size for file in options.out.rglob("*") if file.is_file())
    names = ", ".join(map(repr, arrays)) if len(arrays) <= 8 else f"{len(arrays):,} fields"
    say(f"Wrote {len(reader):,} samples with {names} to {options.out} ({tqdm.format_sizeof(size, 'B')})")


def _open(options: argparse.Namespace) -> Reader:
    path, samples, settings = options.data, options.samples, dict(options.option)
    if options.labels is None and options.responses is None:
        if samples is None:
            return open_named(path, None, settings)
        # Like `train`, keep a target that is named as one. Unlike it, do without.
        if not named_targets(path, settings):
            names = samples.split(",")
            return open_named(path, {"samples": names if len(names) > 1 else samples}, settings)
    return choose_data(path, path, samples, options.labels, options.responses, settings).reader


def _copy(reader: Reader, size: int | None, folders: dict[str, Path]) -> None:
    shard_bytes = min(_SHARD_BYTES, _ALL_SHARDS_BYTES // len(folders))
    writers: dict[str, ArrayWriter] = {}
    with tqdm(total=len(reader), desc="converting", unit=" samples", disable=None) as progress:
        for block in blocks(reader, size):
            for name, rows in block.items():
                if name not in writers:
                    writers[name] = ArrayWriter(folders[name], rows, len(reader), shard_bytes)
                writers[name].append(rows)
            progress.update(len(rows))
        for writer in writers.values():
            writer.finish()


def _array_names(fields: Iterable[str]) -> dict[str, str]:
    """A folder's name for each field, whose own may be any text. Some file systems ignore letter case."""
    names: dict[str, str] = {}
    taken = set()
    for field in fields:
        name = stem = re.sub(r"[^A-Za-z0-9-]+", "_", field).strip("_")[:80] or "field"
        count = 1
        while name.lower() in taken:
            count += 1
            name = f"{stem}_{count}"
        taken.add(name.lower())
        names[field] = name
    return names


def _description(reader: Reader, name: str, array: str) -> dict[str, Any]:
    described: dict[str, Any] = {"name": name, "array": array}
    field = reader.fields[name]
    if field.classes is not None:
        described["classes"] = list(field.classes)
    if None not in field.shape and len(points := reader.slice_points(name)) > 2:
        described["slice_points"] = [int(point) for point in points]
    return described
