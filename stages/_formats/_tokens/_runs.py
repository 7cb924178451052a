"""A run is tokens end to end, of which any pieces can be read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....pipeline._internal import allocate
from ....store._internal import grouped
from ..._data._columns import Array, Indices
from .._mapped import fill
from .._versions import FileVersion


class Run(ABC):
    """Its methods take pieces by their `starts` and `sizes`, which are in range and not empty."""

    source: str
    size: int
    dtype: np.dtype[Any]
    has_documents = False
    #: Whether reading one token costs as much as reading all.
    compressed = False

    @abstractmethod
    def read(self, starts: Indices, sizes: Indices) -> Array:
        """The pieces' tokens, end to end."""

    def beginnings(self, starts: Indices, sizes: Indices) -> Indices:
        """The places in what `read` gives at which a document begins, in any order and perhaps twice."""
        raise NotImplementedError


class Stored(Run):
    """Whole numbers that lie in a file as they would in memory."""

    def __init__(self, file: FileVersion, offset: int, size: int, dtype: np.dtype[Any]) -> None:
        self.source, self.size, self.dtype = file.source, size, dtype
        self._file, self._offset = file, offset

    def read(self, starts: Indices, sizes: Indices) -> Array:
        width = self.dtype.itemsize
        data = allocate((int(sizes.sum()) * width,), np.dtype(np.uint8))
        with self._file:
            fill(self._file, data, starts * width + self._offset, sizes * width, ahead=False)
        return data.view(self.dtype)


class Joined(Run):
    def __init__(self, source: str, runs: Sequence[Run]) -> None:
        self.source, self.runs = source, [run for run in runs if run.size]
        self.bounds = np.cumsum([0, *(run.size for run in self.runs)], dtype=np.int64)
        self.size = int(self.bounds[-1])
        common = np.result_type(np.uint8, *{run.dtype for run in self.runs})
        # Never uint64, which NumPy would join with a signed type as floats.
        self.dtype = common if np.can_cast(common, np.int64) else np.dtype(np.int64)
        self.has_documents = all(run.has_documents for run in self.runs)
        self.compressed = any(run.compressed for run in self.runs)

    def read(self, starts: Indices, sizes: Indices) -> Array:
        if len(self.runs) == 1:
            return self.runs[0].read(starts, sizes).astype(self.dtype, copy=False)
        owners, starts, sizes = cut(self.bounds, starts, sizes)
        tokens, places, lengths = allocate((int(sizes.sum()),), self.dtype), _before(sizes), sizes.tolist()
        alike = sizes.min() == sizes.max()  # as rows are, unless one spans two runs
        for owner, own in grouped(owners):
            found, at = self.runs[owner].read(starts[own], sizes[own]), 0
            if alike:
                tokens.reshape(len(sizes), -1)[own] = found.reshape(len(own), -1)
                continue
            for piece, place in zip(own.tolist(), places[own].tolist(), strict=True):
                tokens[place : place + lengths[piece]] = found[at : at + lengths[piece]]
                at += lengths[piece]
        return tokens

    def beginnings(self, starts: Indices, sizes: Indices) -> Indices:
        owners, starts, sizes = cut(self.bounds, starts, sizes)
        places, found = _before(sizes), []
        for owner, own in grouped(owners):
            within, before = self.runs[owner].beginnings(starts[own], sizes[own]), _before(sizes[own])
            found.append(within + (places[own] - before)[before.searchsorted(within, side="right") - 1])
        return np.concatenate(found)


def cut(bounds: Indices, starts: Indices, sizes: Indices) -> tuple[Indices, Indices, Indices]:
    """Pieces, cut at rising `bounds`: each part's interval, its start within that, and its size."""
    ends = starts + sizes
    pieces, owners = spans(bounds.searchsorted(starts, side="right") - 1, bounds.searchsorted(ends))
    firsts = np.maximum(starts[pieces], bounds[owners])
    return owners, firsts - bounds[owners], np.minimum(ends[pieces], bounds[owners + 1]) - firsts


def spans(lows: Indices, highs: Indices) -> tuple[Indices, Indices]:
    """For all the numbers from each low up to its high: which pair they belong to, and the numbers."""
    counts = highs - lows
    pairs = np.arange(len(counts)).repeat(counts)
    return pairs, np.arange(len(pairs)) + (lows - _before(counts))[pairs]


def placed(tokens: Indices, pieces: Indices, starts: Indices, sizes: Indices) -> Indices:
    """Where these tokens of a run, each from one of the pieces, stand when those are end to end."""
    places: Indices = tokens + (_before(sizes) - starts)[pieces]
    return places


def _before(sizes: Indices) -> Indices:
    before: Indices = sizes.cumsum() - sizes
    return before
