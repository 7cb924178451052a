"""Finds chunks that a shard lacks, for which zarr-python gives the fill value and no sign."""

import math
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._data._columns import Indices
from ._nodes import Node

if TYPE_CHECKING:
    import zarr

#: What the index of a shard gives as the offset of a chunk that is not stored.
_ABSENT = 2**64 - 1


def has_odd_shards(node: Node) -> bool:
    """Whether the shards are transposed, nested or compressed whole, or their index is transposed."""
    codecs = node.metadata.get("codecs", [])
    if not any(codec["name"] == "sharding_indexed" for codec in codecs):
        return False
    if len(codecs) > 1:
        return True
    settings = codecs[0]["configuration"]
    inner = {codec["name"] for codec in settings["codecs"]}
    return "sharding_indexed" in inner or settings["index_codecs"][0]["name"] != "bytes"


def with_another_fill_value(node: Node, array: "zarr.Array[Any]") -> Node:
    """What reads differently there is a gap. That holds for shards of any form, but takes a second read."""
    one, zero = np.ones((), array.dtype)[()], np.zeros((), array.dtype)[()]
    value = array.metadata.dtype.to_json_scalar(zero if array.fill_value == one else one, zarr_format=3)
    return replace(node, metadata=node.metadata | {"fill_value": value})


def shard_with_gap(node: Node, array: "zarr.Array[Any]", rows: Indices, axis: int) -> str | None:
    """The key of a shard that lacks a chunk of these rows along `axis`, if there is one."""
    if array.shards is None:
        return None
    per_shard = (np.array(array.shards) // array.chunks).tolist()
    # Along each axis, the chunks that are needed. A shard at the array's edge has places for more.
    needed = [np.arange(-(-size // chunk)) for size, chunk in zip(array.shape, array.chunks, strict=True)]
    needed[axis] = np.unique(rows // array.chunks[axis])
    axes = list(zip(needed, per_shard, strict=True))
    for shard in product(*(np.unique(chunks // count).tolist() for chunks, count in axes)):
        key = array.metadata.encode_chunk_key(shard)
        index = _index(node, key, math.prod(per_shard))
        inside = (
            chunks[chunks // count == at] % count for at, (chunks, count) in zip(shard, axes, strict=True)
        )
        if index is None or (index[::2].reshape(per_shard)[np.ix_(*inside)] == _ABSENT).any():
            return key
    return None


def _index(node: Node, key: str, count: int) -> Any:
    """Each chunk's offset and length."""
    settings = node.metadata["codecs"][0]["configuration"]
    size = 16 * count + 4 * (len(settings["index_codecs"]) - 1)  # with a checksum, if there is one
    part = slice(0, size) if settings.get("index_location") == "start" else slice(-size, None)
    data = node.storage.get(node.prefix + key, part)
    return None if data is None else np.frombuffer(data, np.uint64, 2 * count)
