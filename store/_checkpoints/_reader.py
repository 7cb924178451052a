"""Reading one checkpoint, with every size checked before memory is taken for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._ranks._comm import Bytes
from . import _format
from ._decode import Decoder, LazyDecoder, Span
from ._format import Damage
from ._stored import Chunks, check_memory, new_bytes


@dataclass(frozen=True)
class Saved:
    """A loaded checkpoint. `local` is None if it was saved on another number of ranks."""

    step: int
    path: Path
    ranks: int
    replicated: Any
    leading: Any
    local: Any


class Group(NamedTuple):
    """A group's attributes. Only a distributed checkpoint has the last two."""

    step: int
    ranks: int
    rank: int | None
    save_id: str | None


class _Part(NamedTuple):
    """A part whose metadata has been checked."""

    attributes: dict[str, Any]
    chunks: Chunks


class StoredPart(NamedTuple):
    """A part that has been read but not decoded, which can be sent to another rank."""

    attributes: dict[str, Any]
    data: dict[Span, Bytes]

    def decode(self) -> Any:
        with torch.inference_mode(False):
            data = {span: new_bytes(span[1]).copy_(torch.from_numpy(x)) for span, x in self.data.items()}
            return _decode(self.attributes, data)


def read_checkpoint(
    path: Path, *, rank: int, ranks: int, distributed: bool = False, lazily: bool = False
) -> Saved:
    """Raises `Damage` if files changed after the save, and ValueError if they are whole but unusable.

    With `lazily`, the tensors of `replicated` are `Stored`, and `ranks` that share the folder each look for
    damage in their share of its chunks.
    """
    step, saved_ranks, *_ = read_group(path, distributed=distributed)
    names = ["replicated", "leading", *[_format.local_part(rank)] * (saved_ranks == ranks)]
    with _refusing(path), torch.inference_mode(False):
        parts = [_open_part(path / name, step) for name in names]
        first, *rest = parts
        check_memory(first.chunks.size // (ranks or 1 if lazily else 1) + sum(x.chunks.size for x in rest))
        if lazily:
            replicated = _decode_lazily(first, *((0, 1) if distributed else (rank, ranks or 1)))
        else:
            replicated = _decode(first.attributes, _read_spans(first))
        leading, *local = (_decode(part.attributes, _read_spans(part)) for part in rest)
    return Saved(step, path, saved_ranks, replicated, leading, local[0] if local else None)


def read_or_damage(path: Path, rank: int, ranks: int, *, distributed: bool, lazily: bool) -> Saved | str:
    """The checkpoint, or else what is damaged in it."""
    try:
        return read_checkpoint(path, rank=rank, ranks=ranks, distributed=distributed, lazily=lazily)
    except Damage as damage:
        return str(damage) if ranks == 1 else f"on rank {rank}, {damage}"


def read_group(path: Path, *, distributed: bool) -> Group:
    with _refusing(path):
        group = _read_group(path)
    if group.rank is not None and not distributed:
        raise ValueError(
            f"checkpoint {path} is one rank's copy of a distributed checkpoint, whose rank count is fixed "
            f"at {group.ranks}. Resume with distributed checkpoints on that many ranks."
        )
    if group.rank is None and distributed:
        raise ValueError(
            f"checkpoint {path} is shared, and this run's are distributed. Resume with shared checkpoints, "
            "or use another folder."
        )
    return group


def read_stored_part(array: Path, step: int) -> StoredPart:
    part = _open_part(array, step)
    check_memory(part.chunks.size)
    return StoredPart(part.attributes, {span: tensor.numpy() for span, tensor in _read_spans(part).items()})


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        reason = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(
            f"checkpoint {path} cannot be loaded: {reason}. To go on without it, move it out of its folder."
        ) from error


def _read_group(path: Path) -> Group:
    group = _format.read_metadata(path)
    if version := _format.newer_version(group):
        raise ValueError(
            f"it has format version {version}, and this release reads up to version {_format.VERSION}. "
            "Upgrade Headrace"
        )
    _format.verify_metadata(path, group)
    attributes = group["attributes"]
    _check_understood(path, group, _format.group_document(0, 0) | {"attributes": attributes})
    own = (_count(attributes["rank"]), str(attributes["save"])) if "rank" in attributes else (None, None)
    return Group(_count(attributes["step"]), _count(attributes["ranks"]), *own)


def _open_part(array: Path, step: int) -> _Part:
    document = _format.read_metadata(array)
    _format.verify_metadata(array, document)
    attributes = document["attributes"]
    if (attributes["step"], attributes["part"]) != (step, array.name):
        raise Damage(f"{array.name} was copied from another place")
    size = _count(document["shape"][0])
    chunk_size = _count(document["chunk_grid"]["configuration"]["chunk_shape"][0])
    if not 0 < chunk_size <= _format.MAX_CHUNK_BYTES:
        raise ValueError(f"{array.name} claims chunks of {chunk_size:,} bytes, outside the format's limits")
    _check_understood(array, document, _format.array_document(size, chunk_size, attributes))
    return _Part(attributes, Chunks(array, size, chunk_size))


def _check_understood(node: Path, document: _format.Document, expected: _format.Document) -> None:
    """Zarr has a reader fail on a codec or an extension that it does not apply, unless that is optional."""
    for key in document | expected:
        value = document.get(key)
        optional = key not in expected and isinstance(value, dict) and value.get("must_understand") is False
        if value != expected.get(key) and not optional:
            raise ValueError(f"{node.name} has {value!r:.80} as its {key!r:.40}, which this format does not")


def _decode(attributes: dict[str, Any], data: dict[Span, torch.Tensor]) -> Any:
    return Decoder(attributes["tensors"], data).decode(attributes["tree"])


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"it has {value!r:.40} in place of a count")
    return value


def _spans(index: dict[str, Any], size: int) -> list[Span]:
    """The distinct spans in order. They may not overlap, so together they take at most `size` bytes."""
    spans = sorted({(_count(entry["offset"]), _count(entry["nbytes"])) for entry in index.values()})
    end = 0
    for offset, length in spans:
        if offset < end or offset + length > size:
            raise ValueError(f"a tensor claims {length:,} bytes at {offset:,}, which are not its own")
        end = offset + length
    return spans


def _read_spans(part: _Part) -> dict[Span, torch.Tensor]:
    spans = _spans(part.attributes["tensors"], part.chunks.size)
    part.chunks.verify_sizes()
    return {span: part.chunks.read(*span) for span in spans}


def _decode_lazily(part: _Part, rank: int, ranks: int) -> Any:
    index, chunks = part.attributes["tensors"], part.chunks
    spans = _spans(index, chunks.size)
    chunks.verify_sizes()
    for number in range(rank, chunks.count, ranks):
        chunks.chunk(number)
    return LazyDecoder(index, spans, chunks).decode(part.attributes["tree"])
