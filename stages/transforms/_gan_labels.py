"""Labels that mark samples as real or fake."""

import numpy as np

from .._data._columns import Array
from .._data._parcel import Parcel
from .._data._random import Draws
from ._transform import Transform


class GANLabels(Transform):
    """Set `field` to int64 labels for a discriminator, adding it if the batch lacks it.

    With `value` 1 every sample gets 1. With 0, the first half of each global batch gets 1 and the rest 0.
    """

    def __init__(self, value: int, *, field: str = "labels") -> None:
        if value not in (0, 1):
            raise ValueError(f"value={value!r} is unknown. Use 1 for all real, or 0 for half real.")
        self.value = value
        super().__init__([field])

    def _run(self, parcel: Parcel, draws: Draws) -> None:
        halves = np.repeat(parcel.global_sizes, np.diff(parcel.bounds)) // 2
        is_real = (parcel.positions % parcel.batch_size < halves) | bool(self.value)
        parcel.columns[self.fields[0]] = is_real.astype(np.int64)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        raise AssertionError("a row's label depends on its place in the batch, which only `_run` knows")
