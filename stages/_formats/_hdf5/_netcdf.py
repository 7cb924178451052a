"""What netCDF-4 adds to HDF5: named dimensions, and text stored as a row of characters."""

from typing import Any

import numpy as np

from ..._data._columns import Array, Indices
from .._variable import Derived, Variable

#: How netCDF starts the name of a dimension that has no coordinates.
_BARE = b"This is a netCDF dimension but not a netCDF variable"


def with_dimensions(variable: Variable, stored: Variable, dataset: Any) -> Variable:
    """`variable`, which was made from the `stored` rows of `dataset`, as netCDF means it."""
    if not (scales := _scales(dataset)):
        return variable
    if dataset.dtype == "S1" and len(scales) > 1 and scales[-1].attrs.get("NAME", b"").startswith(_BARE):
        return _Words(stored)
    variable.dimensions = dimensions_of(dataset)
    return variable


def dimensions_of(dataset: Any) -> tuple[str, ...]:
    return tuple(str(scale.name).rpartition("/")[2] for scale in _scales(dataset))


def _scales(dataset: Any) -> list[Any]:
    """Each axis's dimension. Other files than netCDF's may attach any number of scales, with any meaning."""
    if "DIMENSION_LIST" not in dataset.attrs or any(len(axis) != 1 for axis in dataset.dims):
        return []
    scales = [axis[0] for axis in dataset.dims]
    return scales if all("_Netcdf4Dimid" in scale.attrs for scale in scales) else []


class _Words(Derived):
    """Characters, joined along their last axis."""

    def __init__(self, stored: Variable) -> None:
        super().__init__(stored)
        self.shape, self.dtype = stored.shape[:-1], np.dtypes.StringDType()

    def take(self, indices: Indices) -> Array:
        letters = np.ascontiguousarray(self._stored.take(indices))
        words = letters.view(f"S{letters.shape[-1]}")[..., 0]
        return np.strings.decode(words, "utf-8").astype(self.dtype)
