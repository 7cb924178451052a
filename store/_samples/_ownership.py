"""Which samples are a rank's own."""

import numpy as np

from ._records import Indices


class Ownership:
    """Which rank keeps which sample: a pure function of the index, so a resumed job needs no saved map.

    A *unit* is a chunk, or a sample if there are none. Rank r of P owns units r, r+P, and so on.
    """

    def __init__(self, length: int, chunks: Indices | None, rank: int, size: int) -> None:
        self.length, self.rank, self.size = length, rank, size
        self._bounds = None if chunks is None else np.append(chunks, length)
        #: The length of all chunks but the last, if they have one.
        self._even = 0
        #: How many units and samples this rank owns, and the most samples that any rank does.
        self.units = len(range(rank, length if chunks is None else len(chunks), size))
        if self._bounds is None:
            self.samples, self.most_samples = self.units, -(-length // size)
        else:
            sizes = np.diff(self._bounds)
            self._even = int(sizes[0]) if (sizes[:-1] == sizes[0]).all() and sizes[-1] <= sizes[0] else 0
            self._first_slots = np.append(0, sizes[rank::size].cumsum())
            self.samples = int(self._first_slots[-1])
            self.most_samples = int(np.bincount(np.arange(len(sizes)) % size, sizes).max())

    def unit_of(self, indices: Indices) -> Indices:
        if self._even:
            return indices // self._even
        return indices if self._bounds is None else self._bounds.searchsorted(indices, side="right") - 1

    def first_of(self, units: Indices) -> Indices:
        return units if self._bounds is None else self._bounds[units]

    def owner_of(self, indices: Indices) -> Indices:
        return self.unit_of(indices) % self.size

    def slot_of(self, indices: Indices) -> Indices:
        """A number from 0 up to `samples` for each of this rank's own indices."""
        if self._bounds is None or self.size == 1:
            return indices // self.size
        units = self.unit_of(indices)
        slots: Indices = self._first_slots[units // self.size] + indices - self._bounds[units]
        return slots

    def sizes_of(self, units: Indices) -> Indices:
        return np.ones_like(units) if self._bounds is None else self._bounds[units + 1] - self._bounds[units]

    def indices_of(self, units: Indices) -> Indices:
        return units if self._bounds is None else runs(self._bounds[units], self.sizes_of(units))


def runs(firsts: Indices, sizes: Indices) -> Indices:
    """So many consecutive numbers from each of `firsts`."""
    numbers: Indices = np.arange(sizes.sum()) + np.repeat(firsts - sizes.cumsum() + sizes, sizes)
    return numbers


def grouped(keys: Indices) -> list[tuple[int, Indices]]:
    """Each distinct key, with the places at which it stands."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return list(zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False))
