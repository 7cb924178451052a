"""Some of a reader's samples: `subset` and `split`."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...pipeline._internal import whole_number
from .._data._columns import Indices
from .._data._permutation import Permutation
from .._data._random import Purpose, derive_key, random_words
from .._data._reader import Reader, checked_indices, chunks_of
from .._data._rows import Rows
from .._data._series import Series
from ._view import View, as_reader, cuts_documents, fields_of, is_tiled, narrowed, overlap_of, series_of

#: A random choice from up to this many samples is held as a sorted list, so that it reads in storage order.
#: A larger one is computed as it is read, in constant memory.
_LISTED_UP_TO = 2**24
#: Rows of tokens are held out in this many stretches. Saved runs depend on it: it must never change.
_STRETCHES = 16


class Subset(View):
    keeps_samples_whole = True
    #: Where it begins, if it is one run of its source's samples.
    start: int | None = None

    def __init__(self, reader: Any, length: int, source_indices: Callable[[Indices], Indices]) -> None:
        self.parts = [reader]
        self._length = length
        self._source_indices = source_indices
        if (fields := fields_of(reader)) is not None:
            self.fields, self.packed = fields, reader.packed

    def __len__(self) -> int:
        return self._length

    def series(self) -> Series:
        whole = series_of(self.parts[0])
        if self.start is not None:
            return whole.between(self.start, self.start + len(self))
        if whole.times is None and not len(whole.breaks):
            return whole
        return whole.at(self._source_indices(np.arange(len(self))))

    def narrowed(self) -> Reader | None:
        part = narrowed(self.parts[0])
        return None if part is None else Subset(part, self._length, self._source_indices)

    def route(self, indices: Indices) -> list[tuple[Any, Indices]]:
        return [(self.parts[0], self._source_indices(indices))]

    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        return answers[0]


def _with_chunks(part: Subset, rank_of: Callable[[Indices], Indices]) -> Subset:
    """Give a subset in storage order its source's chunks. `rank_of` counts its samples below an index."""
    if (chunks := chunks_of(part.parts[0])) is not None:
        starts = np.unique(rank_of(chunks))
        part.chunks = starts[starts < len(part)]
    return part


def _consecutive(reader: Any, start: int, count: int) -> Subset:
    part = Subset(reader, count, partial(np.add, start))
    part.start = start
    return _with_chunks(part, lambda indices: np.clip(indices - start, 0, count))


def _permuted(permutation: Permutation, start: int, indices: Indices) -> Indices:
    return permutation(indices + start)


def _shuffled(reader: Any, key: int, start: int, count: int) -> Subset:
    """The samples at positions `start` up to `start + count` of a permutation."""
    permutation = Permutation(len(reader), key)
    if len(reader) > _LISTED_UP_TO:
        part = Subset(reader, count, partial(_permuted, permutation, start))
    else:
        blocks = np.array_split(np.arange(start, start + count), count // 65536 + 1)
        chosen = np.sort(np.concatenate([permutation(block) for block in blocks]))
        part = _with_chunks(Subset(reader, count, chosen.take), chosen.searchsorted)
    part.random = True
    return part


def _in_stretches(reader: Any, key: int, sizes: list[int]) -> list[Subset]:
    """Equal sections, each of which the first part fills, but for one random place where the others lie."""
    counts = np.diff(np.outer(np.arange(_STRETCHES + 1), sizes) // _STRETCHES, axis=0)
    before = (random_words(key, np.arange(_STRETCHES)) >> np.uint64(1)).astype(np.int64) % (counts[:, 0] + 1)
    lengths = np.column_stack([before, counts[:, 1:], counts[:, 0] - before]).ravel()
    starts, owners = lengths.cumsum() - lengths, np.tile([*range(len(sizes)), 0], _STRETCHES)
    return [_of_stretches(reader, starts[owners == x], lengths[owners == x]) for x in range(len(sizes))]


def _of_stretches(reader: Any, starts: Indices, lengths: Indices) -> Subset:
    part = Subset(reader, int(lengths.sum()), partial(_along, lengths.cumsum(), starts + lengths))
    part.random = True
    return _with_chunks(part, lambda indices: np.clip(indices[:, None] - starts, 0, lengths).sum(1))


def _along(own_ends: Indices, source_ends: Indices, indices: Indices) -> Indices:
    found: Indices = indices + (source_ends - own_ends)[own_ends.searchsorted(indices, side="right")]
    return found


def _share(name: str, fraction: float, length: int) -> int:
    """floor(fraction · length), with the fraction as it was written: 0.29 of 100 is 29, not 28."""
    if isinstance(fraction, bool) or not isinstance(fraction, int | float | Fraction | np.floating):
        raise TypeError(f"{name} must be a fraction between 0 and 1, not {fraction!r}")
    if not 0 < fraction <= 1:
        raise ValueError(f"{name} must be a fraction above 0 and at most 1, not {fraction!r}")
    count = math.floor(Fraction(str(fraction)).limit_denominator(10**9) * length)
    if count == 0:
        raise ValueError(
            f"{name}={fraction} of {length:,} samples is none; use a larger fraction or more data"
        )
    return count


def subset(
    reader: Any,
    *,
    first: int | None = None,
    count: int | None = None,
    fraction: float | None = None,
    indices: ArrayLike | None = None,
    seed: int = 0,
) -> Reader:
    """A reader over some of `reader`'s samples, chosen by exactly one of these.

    Args:
        first: That many from the start.
        count: That many at random, by `seed`.
        fraction: floor(fraction · N) at random, by `seed`.
        indices: The given ones, in the given order.
    """
    reader = as_reader(reader)
    choices = {"first": first, "count": count, "fraction": fraction, "indices": indices}
    given = [name for name, value in choices.items() if value is not None]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise ValueError(f"subset takes exactly one of first, count, fraction and indices, but got {found}")
    if indices is not None:
        chosen = checked_indices(indices, len(reader)).copy()
        if not len(chosen):
            raise ValueError("indices is empty, so the subset would have no samples")
        return Subset(reader, len(chosen), chosen.take)
    if fraction is not None:
        size = _share("fraction", fraction, len(reader))
    else:
        size = whole_number(given[0], choices[given[0]], 1)
    if size > len(reader):
        raise ValueError(f"{given[0]}={size:,} is more than the reader's {len(reader):,} samples")
    if first is not None:
        return _consecutive(reader, 0, size)
    return _shuffled(reader, derive_key(Purpose.SUBSET, whole_number("seed", seed, 0)), 0, size)


def split(
    reader: Any, *, seed: int = 0, shuffle: bool = True, gap: int | None = None, **fractions: float
) -> dict[str, Reader]:
    """Disjoint parts of `reader` by name: floor(f · N) samples for each fraction f, and the rest for `train`.

    With `shuffle=False` the parts are consecutive, `train` first and the others as they are named, with `gap`
    samples left out between neighbours: by default none, or so many windows or tiles that no parts overlap.
    Rows of `tokens` are held out in 16 stretches, so that few documents lie in two parts. With `gap=0` they
    are chosen one by one.
    """
    reader = as_reader(reader)
    if "train" in fractions or not fractions:
        raise ValueError(
            "name the parts to hold out, as in split(reader, validation=0.1); train gets the rest"
        )
    in_stretches = shuffle and gap is None and cuts_documents(reader)
    if gap is None and (gap := overlap_of(reader)) and shuffle:
        if is_tiled(reader):
            raise ValueError(
                f"tiles up to {gap:,} apart overlap, so a random split would train on the held-out ones. "
                "Split the rows and take patches of each part, or pass shuffle=False for consecutive parts, "
                "or gap=0 if the parts may overlap."
            )
        raise ValueError(
            f"windows up to {gap:,} apart share rows, so a random split would train on the held-out ones. "
            "Pass shuffle=False for consecutive parts, or gap=0 if the parts may share rows."
        )
    if (gap := whole_number("gap", gap, 0)) and shuffle:
        raise ValueError(f"gap={gap} separates consecutive parts, so it needs shuffle=False")
    sizes = {name: _share(name, fraction, len(reader)) for name, fraction in fractions.items()}
    rest = len(reader) - sum(sizes.values()) - gap * len(sizes)
    if rest < 1:
        held = ", ".join(f"{size:,} for {name}" for name, size in sizes.items())
        gaps = f" and gaps of {gap:,}" if gap else ""
        raise ValueError(f"{held}{gaps} leave none of the {len(reader):,} samples to train on; hold out less")
    key = derive_key(Purpose.SPLIT, whole_number("seed", seed, 0))
    if in_stretches:
        return dict(zip(["train", *sizes], _in_stretches(reader, key, [rest, *sizes.values()]), strict=True))
    parts: dict[str, Reader] = {}
    start = 0
    for name, size in {"train": rest, **sizes}.items():
        parts[name] = _shuffled(reader, key, start, size) if shuffle else _consecutive(reader, start, size)
        start += size + gap
    return parts
