"""Random numbers as pure functions of keys.

Saved runs depend on these values, so they use only integer arithmetic and none of NumPy's generators,
whose streams may change between versions. The mixing function is SplitMix64's (Steele, Lea and Flood, 2014).
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._columns import Indices

Words: TypeAlias = NDArray[np.uint64]

_MASK = 2**64 - 1
_GAMMA = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
# As arrays, which NumPy takes faster than numbers.
_STEP, _LAST_SHIFT = np.array(_GAMMA, np.uint64), np.array(31, np.uint64)
_ROUNDS = [(np.array(x, np.uint64), np.array(y, np.uint64)) for x, y in ((30, _FIRST), (27, _SECOND))]


class Purpose(IntEnum):
    """The first part of every key, which keeps the uses of one seed apart. The values are fixed."""

    SHUFFLE = 1
    TRANSFORM = 2
    SUBSET = 3
    SYNTHETIC = 4
    SPLIT = 5
    CHUNKS = 6
    WEIGHTED = 7
    LENGTHS = 8
    STREAM = 9
    GLOBALS = 10
    MIXTURE = 11


def derive_key(*parts: int) -> int:
    """A 64-bit key that depends on every part, and on their order."""
    key = 0
    for part in parts:
        key = ((key ^ int(part)) + _GAMMA) & _MASK
        key = ((key ^ key >> 30) * _FIRST) & _MASK
        key = ((key ^ key >> 27) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def random_words(key: int | Words, counters: Indices | Words) -> Words:
    """64 random bits for each counter. An array of keys broadcasts against the counters."""
    words: Words = counters.astype(np.uint64) * _STEP + np.asarray(key, np.uint64)
    for shift, factor in _ROUNDS:
        words ^= words >> shift
        words *= factor
    words ^= words >> _LAST_SHIFT
    return words


def unit_floats(words: Words) -> NDArray[np.float64]:
    """Uniform values in [0, 1)."""
    return (words >> np.uint64(11)) * 2.0**-53


def uniforms_of(
    seed: int, epoch: int, counts: Sequence[tuple[int, int]], positions: Indices
) -> list[NDArray[np.float64]]:
    """`Draws.uniform` for several transforms at once, given each one's place and count."""
    keys, counters, bounds = _lines(seed, epoch, tuple(counts))
    numbers = unit_floats(random_words(random_words(keys, positions), counters))
    return [numbers[start:end] for start, end in pairwise(bounds)]


@lru_cache(maxsize=64)
def _lines(seed: int, epoch: int, counts: tuple[tuple[int, int], ...]) -> tuple[Words, Words, list[int]]:
    lines = [
        (derive_key(Purpose.TRANSFORM, seed, epoch, place), 1 + n)
        for place, count in counts
        for n in range(count)
    ]
    keys, counters = np.array(lines, np.uint64).reshape(-1, 2, 1).swapaxes(0, 1)
    return keys, counters, [0, *accumulate(count for _, count in counts)]


class Draws:
    """The random numbers of one transform for some samples, keyed by their positions in an epoch's order.

    Asking twice gives the same numbers: a transform takes all that it needs in one call.
    """

    def __init__(self, seed: int, epoch: int, transform: int, positions: Indices) -> None:
        self._parts = (Purpose.TRANSFORM, seed, epoch, transform)
        self._positions = positions

    def uniform(self, count: int) -> NDArray[np.float64]:
        """`count` values in [0, 1) for each sample, with shape (count, samples)."""
        return unit_floats(random_words(self._keys(), np.arange(1, count + 1)[:, None]))

    def generators(self) -> list[np.random.Generator]:
        """A NumPy generator for each sample."""
        return [np.random.Generator(np.random.PCG64(key)) for key in self._keys().tolist()]

    def _keys(self) -> Words:
        return random_words(derive_key(*self._parts), self._positions)
