"""Mirroring top and bottom."""

from collections.abc import Sequence

from .._data._columns import Array
from ._arguments import probability
from ._planes import as_lines, as_planes
from ._transform import Transform


class RandomVerticalFlip(Transform):
    """Turn each sample upside down with probability `p`, in all `fields` or in none."""

    _draws = 1

    def __init__(self, p: float = 0.5, *, fields: str | Sequence[str] = "samples") -> None:
        self.p = probability(p)
        super().__init__(fields)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        lines = as_lines(as_planes(field, rows))
        chosen = uniform[0] < self.p
        lines[chosen] = lines[chosen, :, ::-1]
        return rows
