"""Whether the chunks that were read are still those of the store that was opened.

A chunk that is not there reads as the fill value, so a store that is being removed would give no error.
"""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np

from ..._data._columns import Indices
from ._nodes import Node

_log = logging.getLogger("headrace.stages")

_CHUNK_KEY = re.compile(r"(c|[0-9]+)([./][0-9]+)*")


class Watch:
    def __init__(self, node: Node, array: Any, axis: int) -> None:
        self._node, self._array, self._axis, self._name = node, array, axis, node.name
        self._extent = array.shards or array.chunks
        self._grid = [-(-size // max(1, step)) for size, step in zip(array.shape, self._extent, strict=True)]
        key = node.prefix + ("zarr.json" if node.version == 3 else ".zarray")
        self._metadata = node.storage.witness(key, node.name)
        self._has_counted = False

    @contextmanager
    def over(self, rows: Indices) -> Iterator[None]:
        """Read the rows in here. If the store has changed, that error replaces the result or any other."""
        try:
            yield
        except Exception:
            self._check(rows)
            raise
        if self._check(rows) and not self._has_counted:
            self._has_counted = True
            self._log_unwritten()

    def _check(self, rows: Indices) -> bool:
        """True if a chunk of theirs was never written."""
        try:
            return self._node.storage.lacks(self._keys(rows), self._name)
        finally:
            self._metadata.check_unchanged()

    def _keys(self, rows: Indices) -> Iterator[str]:
        places: list[Any] = [range(count) for count in self._grid]
        places[self._axis] = np.unique(rows // self._extent[self._axis]).tolist()
        prefix, encode = self._node.prefix, self._array.metadata.encode_chunk_key
        for place in product(*places):
            yield prefix + encode(place)

    def _log_unwritten(self) -> None:
        total = math.prod(self._grid)
        stored = sum(bool(_CHUNK_KEY.fullmatch(key)) for key in self._node.storage.keys(self._node.prefix))
        _log.warning(
            "%s of the %s %s of %s were never written, and read as its fill value, %s. Writers leave out "
            "those that hold nothing else. If they may be lost, pass strict=True.",
            f"{max(1, total - stored):,}",
            f"{total:,}",
            "shards" if self._array.shards else "chunks",
            self._name,
            self._array.fill_value,
        )
