"""Seeded data that needs no storage."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...pipeline._internal import whole_number
from .._data._columns import Array, Columns, Indices
from .._data._random import Purpose, derive_key, random_words, unit_floats
from .._data._reader import Field, Reader

#: How many of a sample's values each response depends on.
_TERMS = 8


def synthetic(
    count: int,
    shape: int | Sequence[int],
    *,
    classes: int | None = None,
    responses: int | None = None,
    dtype: DTypeLike = "float32",
    seed: int = 0,
) -> Reader:
    """`count` random samples, each a pure function of `seed` and its index, in constant memory.

    Floats lie in 0..1, and integers in 0..255 (int8: 0..127). `classes=n` adds `labels`: each sample is
    then half its class's pattern and half noise. `responses=n` adds n float32 `responses`, each a linear
    function of the sample.
    """
    lengths = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if np.dtype(dtype).kind not in "iuf":
        raise TypeError(f"dtype must be an integer or float type, not {np.dtype(dtype)}")
    if (count := whole_number("count", count, 1)) > sys.maxsize:
        raise ValueError(f"count must fit in 63 bits, and {count} does not")
    return _Synthetic(
        count,
        tuple(whole_number("each length in shape", length, 1) for length in lengths),
        0 if classes is None else whole_number("classes", classes, 1),
        0 if responses is None else whole_number("responses", responses, 1),
        np.dtype(dtype).newbyteorder("="),
        seed,
    )


def _uniform(key: int, rows: Indices, width: int) -> Array:
    """`width` values in [0, 1) for each of the rows."""
    return unit_floats(random_words(random_words(key, rows)[:, None], np.arange(1, width + 1)))


class _Synthetic(Reader):
    on_storage = False

    def __init__(
        self,
        count: int,
        shape: tuple[int, ...],
        classes: int,
        responses: int,
        dtype: np.dtype[Any],
        seed: int,
    ) -> None:
        self._count, self._shape, self._dtype = count, shape, dtype
        self._classes, self._responses = classes, responses
        self._size = math.prod(shape)
        self._scale = 1 if dtype.kind == "f" else min(256, np.iinfo(dtype).max + 1)
        keys = [derive_key(Purpose.SYNTHETIC, seed, use) for use in range(5)]
        self._noise_key, self._label_key, self._pattern_key, place_key, weight_key = keys
        self._places = (_uniform(place_key, np.arange(_TERMS), responses) * self._size).astype(np.int64)
        self._weights = _uniform(weight_key, np.arange(_TERMS), responses) * 4 - 2
        self.fields = fields = {"samples": Field(shape, dtype)}
        if classes:
            fields["labels"] = Field((), np.dtype(np.int64), tuple(map(str, range(classes))))
        if responses:
            fields["responses"] = Field((responses,), np.dtype(np.float32))

    def __len__(self) -> int:
        return self._count

    def read_stored(self, indices: Indices) -> Columns:
        values = _uniform(self._noise_key, indices, self._size)
        targets: Columns = {}
        if self._classes:
            labels = (random_words(self._label_key, indices) % np.uint64(self._classes)).astype(np.int64)
            present, rows = np.unique(labels, return_inverse=True)
            values = (values + _uniform(self._pattern_key, present, self._size)[rows]) / 2
            targets["labels"] = labels
        samples = (values * self._scale).astype(self._dtype)
        if self._responses:
            targets["responses"] = self._respond(samples)
        return {"samples": samples.reshape(len(indices), *self._shape), **targets}

    def _respond(self, samples: Array) -> Array:
        # Term by term: a matrix product's rounding depends on how many rows it is given.
        total = np.zeros((len(samples), self._responses))
        for places, weights in zip(self._places, self._weights, strict=True):
            total += (samples[:, places].astype(np.float64) / self._scale - 0.5) * weights
        return total.astype(np.float32)
