"""The transforms that treat each value by itself, and so can be left for the device when they come last."""

from abc import abstractmethod
from copy import copy

import numpy as np

from .._data._arithmetic import Operation
from .._data._columns import Array
from .._data._parcel import Parcel
from ._transform import Transform


class Elementwise(Transform):
    @abstractmethod
    def _operations(self, field: str, rows: Array, *, converted: bool) -> list[Operation] | None:
        """The very arithmetic of `_compute` on the uint8 `rows`, or None if it refuses them.

        With `converted`, an earlier transform will have made them float32.
        """

    def _defer(self, batch: Parcel) -> "Elementwise | None":
        """Add to what `batch` owes for its uint8 fields. Returns the transform for the others, if any."""
        others = []
        for field in self.fields:
            rows, operations = batch.columns.get(field), None
            if isinstance(rows, np.ndarray) and rows.dtype == np.uint8 and rows.ndim:
                operations = self._operations(field, rows, converted=field in batch.owed)
            if operations is None:
                others.append(field)
            else:
                batch.owed = {**batch.owed, field: [*batch.owed.get(field, ()), *operations]}
        if not others:
            return None
        rest = copy(self)
        rest.fields = tuple(others)
        return rest
