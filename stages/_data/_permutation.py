"""A random permutation that can be evaluated anywhere, in constant memory.

Saved loader states depend on its values: they must never change.
"""

import math

import numpy as np

from ._columns import Indices
from ._random import Words, derive_key, random_words

#: Up to this size the permutation is made whole, by sorting random words, and so is exactly uniform.
#: A Feistel network over a few elements is measurably not.
_SORTED_UP_TO = 4096
_ROUNDS = 8


class Permutation:
    """A permutation of `range(size)`, chosen by `key`.

    A large one is a Feistel network on a grid just large enough for it. Values that land on the grid's spare
    cells go through the network again (Black and Rogaway's cycle walking).
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        self._table: Indices | None = None
        if size <= _SORTED_UP_TO:
            self._table = np.argsort(random_words(key, np.arange(size)), kind="stable").astype(np.int64)
        else:
            rows = math.isqrt(size - 1) + 1
            self._sides = (np.uint64(rows), np.uint64(-(-size // rows)))
            self._keys = [derive_key(key, turn) for turn in range(_ROUNDS)]

    def __call__(self, positions: Indices) -> Indices:
        if self._table is not None:
            return self._table[positions]
        values = self._network(positions.astype(np.uint64))
        while (spare := np.flatnonzero(values >= self._size)).size:
            values[spare] = self._network(values[spare])
        return values.astype(np.int64)

    def _network(self, values: Words) -> Words:
        columns = self._sides[1]
        row = values // columns
        halves = [row, values - row * columns]
        for turn, key in enumerate(self._keys):
            side = self._sides[turn % 2]
            shift = (random_words(key, halves[1 - turn % 2]) >> np.uint64(32)) * side >> np.uint64(32)
            moved = halves[turn % 2] + shift
            # The sum modulo `side`: where it is too small, the subtraction wraps to a huge value.
            halves[turn % 2] = np.minimum(moved, moved - side)
        result: Words = halves[0] * columns + halves[1]
        return result
