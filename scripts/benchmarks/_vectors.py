"""The work of `_spill` on rows of a few hundred bytes."""

from collections.abc import Iterator

from ._large import VECTORS
from ._results import Comparison
from ._spill import first_epochs
from ._workload import Source


def measure(source: Source, rounds: int, seconds: float) -> Iterator[Comparison | str]:
    return first_epochs(VECTORS, source, rounds)
