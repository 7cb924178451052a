"""Which sample stands at each position of an epoch."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sized

import numpy as np
from numpy.typing import ArrayLike

from .._data._columns import Array, Indices
from .._data._permutation import Permutation
from .._data._random import Purpose, derive_key


class Order(ABC):
    """A pure function from an epoch and positions in it to indices. Step s starts at position s·B."""

    #: The positions in an epoch.
    size: int
    #: What a loader's state calls this order, so that resuming with another is noticed.
    name: str

    @abstractmethod
    def at(self, epoch: int, positions: Indices) -> Indices: ...


class Sequential(Order):
    name = "sequential"

    def __init__(self, size: int) -> None:
        self.size = size

    def at(self, epoch: int, positions: Indices) -> Indices:
        return positions.copy()


class Shuffled(Order):
    name = "shuffled"

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self._seed = seed

    def at(self, epoch: int, positions: Indices) -> Indices:
        return Permutation(self.size, derive_key(Purpose.SHUFFLE, self._seed, epoch))(positions)


def per_sample(name: str, given: ArrayLike) -> Array:
    """One finite number that is not negative for each sample, as a float64 copy."""
    values = np.asarray(given)
    if values.ndim != 1 or values.dtype.kind not in "biuf" or not len(values):
        raise ValueError(f"{name} must be one number per sample, not {values.dtype} of shape {values.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(f"{name}[{bad[0]}] is {values[bad[0]]}; none may be negative, infinite or NaN")
    return values.astype(np.float64)


def check_one_each(name: str, count: int, reader: Sized) -> None:
    if count != len(reader):
        raise ValueError(
            f"there are {count:,} {name} for {len(reader):,} samples. Give one for each sample of the reader "
            "that the loader gets; after a split, that is the part and not the whole."
        )


def fingerprint(values: Array) -> str:
    """Tells a resumed run, or another rank, that an order has changed. Last bits of floats do not count."""
    return f"{zlib.crc32(values.astype('<f4' if values.dtype.kind == 'f' else '<i8').data):08x}"
