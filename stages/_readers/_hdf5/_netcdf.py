"""What netCDF-4 adds to HDF5: named dimensions, and text stored as a row of characters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._columns import Array, Indices
from .._named import listed
from .._variable import Variable

#: How netCDF starts the name of a dimension that has no coordinates.
_BARE = b"This is a netCDF dimension but not a netCDF variable"


def with_dimensions(variable: Variable, stored: Variable, dataset: Any) -> Variable:
    """`variable`, which was made from the `stored` rows of `dataset`, as netCDF means it."""
    if not (scales := _scales(dataset)):
        return variable
    if dataset.dtype == "S1" and len(scales) > 1 and scales[-1].attrs.get("NAME", b"").startswith(_BARE):
        return _Words(stored)
    variable.dimensions = tuple(map(_name, scales))
    return variable


def check_first_dimensions(source: str, datasets: Mapping[str, Any]) -> None:
    """Arrays can be equally long by chance."""
    along: dict[str, list[str]] = {}
    for name, dataset in datasets.items():
        if scales := _scales(dataset):
            along.setdefault(_name(scales[0]), []).append(name)
    if len(along) > 1:
        found = "; ".join(f"{listed(names)} along {dimension!r}" for dimension, names in along.items())
        raise ValueError(
            f"the arrays in {source} run along different dimensions ({found}), so their rows are not the "
            "same samples. Choose those of one, with open_data(..., fields=...)."
        )


def _scales(dataset: Any) -> list[Any]:
    """Each axis's dimension. Other files than netCDF's may attach any number of scales, with any meaning."""
    if "DIMENSION_LIST" not in dataset.attrs or any(len(axis) != 1 for axis in dataset.dims):
        return []
    scales = [axis[0] for axis in dataset.dims]
    return scales if all("_Netcdf4Dimid" in scale.attrs for scale in scales) else []


def _name(scale: Any) -> str:
    return str(scale.name).rpartition("/")[2]


class _Words(Variable):
    """Characters, joined along their last axis."""

    def __init__(self, stored: Variable) -> None:
        self.shape, self.dtype = stored.shape[:-1], np.dtypes.StringDType()
        self.chunk_rows, self.whole_chunks = stored.chunk_rows, stored.whole_chunks
        self._stored = stored

    def take(self, indices: Indices) -> Array:
        letters = np.ascontiguousarray(self._stored.take(indices))
        words = letters.view(f"S{letters.shape[-1]}")[..., 0]
        return np.strings.decode(words, "utf-8").astype(self.dtype)
