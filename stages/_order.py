"""Which sample stands at each position of an epoch."""

from abc import ABC, abstractmethod

from ._columns import Indices
from ._permutation import Permutation
from ._random import Purpose, derive_key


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
