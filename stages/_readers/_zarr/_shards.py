"""Finds chunks that a shard lacks, for which zarr-python gives the fill value and no sign."""

from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._columns import Indices
from ._nodes import Node

if TYPE_CHECKING:
    import zarr

#: What the index of a shard gives as the offset of a chunk that is not stored.
_ABSENT = 2**64 - 1


def shard_with_gap(node: Node, array: "zarr.Array[Any]", rows: Indices) -> str | None:
    """The key of a shard that lacks a chunk of these rows, if there is one."""
    if array.shards is None:
        return None
    per_shard = np.array(array.shards) // array.chunks
    across = -(-np.array(array.shape[1:], np.int64) // array.chunks[1:])  # the chunks along the other axes
    chunks = np.unique(rows // array.chunks[0])
    for first in np.unique(chunks // per_shard[0]).tolist():
        needed = chunks[chunks // per_shard[0] == first] % per_shard[0]
        for rest in product(*map(range, -(-across // per_shard[1:]))):
            key = array.metadata.encode_chunk_key((first, *rest))
            index = _index(node, key, int(per_shard.prod()))
            # A shard at the array's edge has places for chunks beyond it.
            inside = map(slice, across - per_shard[1:] * np.array(rest, np.int64))
            if index is None or (index[::2].reshape(per_shard)[(needed, *inside)] == _ABSENT).any():
                return key
    return None


def _index(node: Node, key: str, count: int) -> Any:
    """Each chunk's offset and length."""
    settings = node.metadata["codecs"][0]["configuration"]
    size = 16 * count + 4 * (len(settings["index_codecs"]) - 1)  # with a checksum, if there is one
    part = slice(0, size) if settings.get("index_location") == "start" else slice(-size, None)
    data = node.storage.get(node.prefix + key, part)
    return None if data is None else np.frombuffer(data, np.uint64, 2 * count)
