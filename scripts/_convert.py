"""`headrace convert`: reads data in its stored order, a bounded piece at a time, into a new store."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from headrace.stages import Loader, transforms
from headrace.store import world

from ._fields import as_list, choose_data, named_targets
from ._new_store import check_free, write_store
from ._reading import Array, Reader, Source, channels_last, in_blocks, readable, to_channels_first
from ._terminal import say

_IMAGES_PER_BLOCK = 32
#: The most that is read at once so that a compressed chunk of the source is not unpacked several times.
_MOST_CHUNK_BYTES = 2**28


def convert(options: argparse.Namespace) -> None:
    if world().size > 1:
        raise ValueError("convert runs in one process, on several threads. Start it without mpiexec.")
    check_free(options.out)
    if options.tokenizer is not None:
        from ._tokenizing import write_tokens

        write_tokens(options)
        return
    if options.end_token is not None:
        raise ValueError("--end-token is for text, so it needs --tokenizer.")
    reader = _open(options)
    if not len(reader):
        raise ValueError(f"{options.data} holds no samples, so there is nothing to convert.")
    write_store(options.out, reader, _blocks(reader, options.size))
    size = sum(file.stat().st_size for file in options.out.rglob("*") if file.is_file())
    fields = reader.fields
    names = ", ".join(map(repr, fields)) if len(fields) <= 8 else f"{len(fields):,} fields"
    say(f"Wrote {len(reader):,} samples with {names} to {options.out} ({tqdm.format_sizeof(size, 'B')})")


def _open(options: argparse.Namespace) -> Reader:
    source, samples = Source(options.data, dict(options.option)), options.samples
    if options.labels is None and options.responses is None:
        if samples is None:
            return source.open()
        # Like `train`, keep a target that is named as one. Unlike it, do without.
        if not named_targets(source):
            return source.open({"samples": samples.split(",") if "," in samples else samples})
    data = choose_data(source, samples, options.labels, options.responses)
    inputs = as_list(data.names["samples"])
    if not data.codes and not (data.text and inputs[1:]):
        return source.open(data.names) if data.text else data.reader
    # Categories cannot be packed among numbers, and `train` tells codes by their names.
    if taken := [name for name in inputs if name in ("samples", "labels", "responses")]:
        raise ValueError(
            f"a table with categories keeps its columns' names, so the store's input {taken[0]!r} would be "
            "taken for the field of that name. Rename it, or convert without --samples, --labels and "
            "--responses."
        )
    return source.open({name: name for name in inputs} | {data.target: data.names[data.target]})


def _blocks(reader: Reader, size: int | None) -> Iterator[dict[str, Array]]:
    """Every sample, each of the first one's shape. With a `size`, images are scaled and cropped to it."""
    for name, field in reader.fields.items():
        if field.dtype.kind not in "biufcUmM" or field.dtype.char in "gG":
            raise ValueError(
                f"the field {name!r} holds {field.dtype}, which a Zarr store cannot. Choose other fields "
                "with --samples and --labels or --responses."
            )
    shapes: dict[str, tuple[int, ...]] = {}
    for rows, columns in _as_stored(reader) if size is None else _resized(reader, size):
        block = {}
        for name, column in columns.items():
            dtype = reader.fields[name].dtype
            if isinstance(column, list):
                _check_shapes(name, rows, column, shapes.setdefault(name, np.shape(column[0])))
            block[name] = array = np.asarray(column, np.dtypes.StringDType() if dtype.kind == "U" else dtype)
            _check_shapes(name, rows, array[:1], shapes.setdefault(name, array.shape[1:]))
        yield block


def _check_shapes(name: str, rows: Array, column: Any, first: tuple[int, ...]) -> None:
    for row, value in zip(rows, column, strict=False):
        if (shape := () if isinstance(value, str) else np.shape(value)) != first:
            remedy = (
                "Give --size N to scale images to one size" if len(first) > 1 else "Pad it or leave it out"
            )
            raise ValueError(
                f"the field {name!r} has the shape {first} in sample 0 and {shape} in sample {row}, but a "
                f"Zarr array has one shape for all. {remedy}, or train on the data as it is."
            )


def _as_stored(reader: Reader) -> Iterator[tuple[Array, dict[str, Any]]]:
    def refuse(row: int, error: Exception) -> None:
        raise ValueError(f"sample {row} cannot be read, so nothing was written: {error}") from error

    for rows in _runs(reader):
        yield from readable(reader, rows, refuse)


def _runs(reader: Reader) -> Iterator[Array]:
    """Blocks of rows, each extended to the end of the source's chunk where memory allows."""
    usual = len(next(in_blocks(reader)))
    fields = reader.fields.values()
    ends = np.append([] if reader.chunks is None else reader.chunks, len(reader)).astype(np.int64)
    most = 0
    if reader.chunks is not None and all(None not in x.shape and x.dtype.itemsize for x in fields):
        most = _MOST_CHUNK_BYTES // max(1, sum(math.prod(x.shape) * x.dtype.itemsize for x in fields))
    start = 0
    while start < len(reader):
        stop = min(start + usual, len(reader))
        end = int(ends[ends.searchsorted(stop)])
        stop = end if end - start <= most else stop
        yield np.arange(start, stop)
        start = stop


def _resized(reader: Reader, size: int) -> Iterator[tuple[Array, dict[str, Any]]]:
    """Through a loader, which decodes on several threads, and no more of each image than the crop needs."""
    field = reader.fields.get("samples")
    if field is None or len(field.shape) not in (2, 3) or field.dtype.kind not in "iuf":
        raise ValueError(
            "--size scales the images in the field 'samples', but the data has none there. "
            "Name them with --samples, or leave --size out."
        )
    steps: list[Any] = [transforms.Resize(size), transforms.CenterCrop(size)]
    if channels_last(field.shape):
        steps.insert(0, to_channels_first(field.shape))
    count = max(1, min(_IMAGES_PER_BLOCK, 2**22 // size**2))
    for batch in Loader(reader, count, shuffle=False, transforms=steps, store=None, device="cpu"):
        yield batch.indices, {name: _from_tensors(batch[name]) for name in reader.fields}


def _from_tensors(column: Any) -> Any:
    if isinstance(column, list):
        return [_from_tensors(row) for row in column]
    return column.numpy() if hasattr(column, "numpy") else column
