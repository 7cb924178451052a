"""Reading one checkpoint, with every size checked before memory is taken for it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import _format
from ._decode import Decoder, Span
from ._format import Damage


@dataclass(frozen=True)
class Saved:
    """A loaded checkpoint. `local` is None if it was saved on another number of ranks."""

    step: int
    path: Path
    ranks: int
    replicated: Any
    leading: Any
    local: Any


def read_checkpoint(path: Path, *, rank: int, ranks: int) -> Saved:
    """Raises `Damage` if files changed after the save, and ValueError if they are whole but unusable."""
    try:
        step, saved_ranks = _read_group(path)
        with torch.inference_mode(False):
            replicated = _read_part(path / "replicated", step)
            leading = _read_part(path / "leading", step)
            local = _read_part(path / _format.local_part(rank), step) if saved_ranks == ranks else None
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        reason = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(
            f"checkpoint {path} cannot be loaded: {reason}. To go on without it, move it out of its folder."
        ) from error
    return Saved(step, path, saved_ranks, replicated, leading, local)


def _read_group(path: Path) -> tuple[int, int]:
    group = _format.read_metadata(path)
    if version := _format.newer_version(group):
        raise ValueError(
            f"it has format version {version}, and this release reads up to version {_format.VERSION}. "
            "Upgrade Headrace"
        )
    _format.verify_metadata(path, group)
    return _count(group["attributes"]["step"]), _count(group["attributes"]["ranks"])


def _read_part(array: Path, step: int) -> Any:
    document = _format.read_metadata(array)
    _format.verify_metadata(array, document)
    attributes = document["attributes"]
    if (attributes["step"], attributes["part"]) != (step, array.name):
        raise Damage(f"{array.name} was copied from another place")
    size = _count(document["shape"][0])
    chunk_size = _count(document["chunk_grid"]["configuration"]["chunk_shape"][0])
    _check_sizes(array, size, chunk_size)
    data = _read_spans(array, _spans(attributes["tensors"], size), chunk_size)
    return Decoder(attributes["tensors"], data).decode(attributes["tree"])


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"it has {value!r:.40} in place of a count")
    return value


def _check_sizes(array: Path, size: int, chunk_size: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > memory:
        raise ValueError(f"{array.name} claims {size:,} bytes, more than this machine's {memory:,} of memory")
    if not 0 < chunk_size <= _format.MAX_CHUNK_BYTES:
        raise ValueError(f"{array.name} claims chunks of {chunk_size:,} bytes, outside the format's limits")
    for index in range(-(-size // chunk_size)):
        _format.verify_chunk_size(_format.chunk_path(array, index), chunk_size)


def _spans(index: dict[str, Any], size: int) -> list[Span]:
    """The distinct spans in order. They may not overlap, so together they take at most `size` bytes."""
    spans = sorted({(_count(entry["offset"]), _count(entry["nbytes"])) for entry in index.values()})
    end = 0
    for offset, length in spans:
        if offset < end or offset + length > size:
            raise ValueError(f"a tensor claims {length:,} bytes at {offset:,}, which are not its own")
        end = offset + length
    return spans


def _read_spans(array: Path, spans: list[Span], chunk_size: int) -> dict[Span, torch.Tensor]:
    """Each span gets memory of its own, so that keeping one tensor does not keep the whole checkpoint."""
    data = {}
    loaded, chunk = -1, torch.empty(0)
    for offset, length in spans:
        target = data[offset, length] = torch.empty(length, dtype=torch.uint8, device="cpu")
        done = 0
        while done < length:
            index, start = divmod(offset + done, chunk_size)
            if index != loaded:
                loaded = index
                chunk = torch.from_numpy(_format.read_chunk(_format.chunk_path(array, index), chunk_size))
            count = min(length - done, chunk_size - start)
            target[done : done + count] = chunk[start : start + count]
            done += count
    return data
