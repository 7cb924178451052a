"""Rows of tokens in their stored type, each with the token after it: an eighth of what a model takes."""

from typing import Any

import numpy as np

from ...pipeline._internal import allocate
from ._columns import Columns

WIDE = np.dtype(np.int64)
#: So many bytes stay in a core's cache. Widening them when they are needed is faster than doing it ahead.
CACHED_BYTES = 2**20


def widened(narrow: dict[str, Any]) -> Columns:
    """`samples` and `labels` in the place of `tokens`. Each field is a new array."""
    tokens = narrow["tokens"]
    cuts = {"samples": tokens[:, :-1], "labels": tokens[:, 1:], **narrow}
    del cuts["tokens"]
    if wide_bytes(narrow) <= CACHED_BYTES:
        return {name: values.astype(WIDE, order="C") for name, values in cuts.items()}
    columns: Columns = {}
    for name, values in cuts.items():
        columns[name] = wide = allocate(values.shape, WIDE)
        wide[...] = values
    return columns


def wide_bytes(narrow: dict[str, Any]) -> int:
    rows, width = narrow["tokens"].shape
    return int(rows * (width - 1) * (len(narrow) + 1) * WIDE.itemsize)
