"""What netCDF4 masks and xarray does not: default fill values, and what is outside the valid range."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._data._columns import Array, Indices
from ..._data._variable import Pointwise, Variable, whole
from .._files import RUN_BYTES
from ._decoding import PACKING, Bounds, decoded, meant_type
from ._library import netcdf4

_UNMASKED = "masked=False reads these arrays as version 0.1 did"
_MOST_GLIMPSED = 2**26


def default_fill(variable: Any) -> Any:
    """The mark of a netCDF4 variable that names none, if it has one. Bytes have no value to spare."""
    dtype = np.dtype(variable.dtype)
    if dtype.kind not in "iuf" or dtype.itemsize == 1 or "_FillValue" in variable.ncattrs():
        return None
    return dtype.type(netcdf4().default_fillvals[dtype.str[1:]])


def masked_as_netcdf4(
    stored: Variable, attributes: Mapping[str, Any], fill: Any, what: str, masked: bool | None, dates: bool
) -> Variable:
    if masked is False or stored.dtype.kind not in "iuf" or None in stored.shape:
        return decoded(stored, attributes, what, dates=dates)
    meant = meant_type(stored.dtype, attributes)
    bounds = _bounds(stored.dtype, meant, attributes)
    fill = fill if meant.kind == stored.dtype.kind else None
    differs = any(bound is not None for bound in bounds)
    is_whole = meant.kind != "f" and attributes.keys().isdisjoint(PACKING[:-1])
    if is_whole and not differs and fill is not None:
        # Were every integer to become a float, so would every class number.
        differs = bool(masked) or _shows(stored, fill)
        if not differs:
            stored, fill = _Unfilled(stored, fill, what), None
    variable = decoded(stored, attributes, what, dates=dates, fill=fill, bounds=bounds)
    variable.earlier_reading = (_UNMASKED,) * differs
    is_packed = meant.kind != "f" and not attributes.keys().isdisjoint(("scale_factor", "add_offset"))
    if masked is None and differs and is_packed:
        _check_range(variable, decoded(stored, attributes, what, fill=fill), attributes, what)
    return variable


def _check_range(bounded: Variable, free: Variable, attributes: Mapping[str, Any], what: str) -> None:
    """Some archives give the range of the unpacked values, and netCDF4 holds the packed ones against it."""
    if any(
        np.asarray(attributes.get(f"valid_{end}", 0)).dtype.kind == "f" for end in ("range", "min", "max")
    ):
        first = np.arange(min(1, free.shape[0] or 0))
        kept, known = ((~np.isnan(glimpse(each, first))).sum() for each in (bounded, free))
        if 2 * kept < known:
            raise ValueError(
                f"the valid range of {what} seems to be that of its unpacked values, as it would turn most "
                "of them to NaN. Pass masked=False to ignore it, as xarray does, or masked=True to apply it."
            )


def _bounds(stored: np.dtype[Any], meant: np.dtype[Any], attributes: Mapping[str, Any]) -> Bounds:
    def exact(name: str, count: int) -> list[Any] | None:
        """netCDF4 ignores what the stored type cannot hold, such as a range of the unpacked values."""
        given = np.ravel(attributes.get(name, []))
        if given.dtype.kind not in "iuf" or len(given) != count:
            return None
        with np.errstate(all="ignore"):
            cast = given.astype(stored.newbyteorder("="))
        return list(cast.view(meant)) if (cast == given).all() else None

    least, most = exact("valid_range", 2) or (exact("valid_min", 1) or [None]) + (
        exact("valid_max", 1) or [None]
    )
    if meant.kind == "f":
        return least, most
    return None if least == np.iinfo(meant).min else least, None if most == np.iinfo(meant).max else most


def glimpse(variable: Variable, rows: Indices) -> Array:
    """The rows, or a corner of those that are too large to be samples."""
    if variable.row_size <= _MOST_GLIMPSED or not len(rows):
        return np.asarray(variable.take(rows))
    side = int(RUN_BYTES ** (1 / len(variable.row_shape)))
    return variable.take_box(rows, whole(min(side, length) for length in variable.row_shape))


def _shows(stored: Variable, fill: Any) -> bool:
    """Whether it is in the first rows, as with a mask of the land, or in the last, as with unwritten ones."""
    length = stored.shape[0] or 0
    count = min(length, max(1, RUN_BYTES // max(1, stored.row_size * stored.dtype.itemsize)))
    rows = np.union1d(np.arange(count), np.arange(length - count, length))
    return bool((glimpse(stored, rows) == fill).any())


class _Unfilled(Pointwise):
    """Integers that are taken to have no missing values."""

    def __init__(self, stored: Variable, fill: Any, what: str) -> None:
        super().__init__(stored)
        self.dtype, self._fill, self._what = stored.dtype, fill, what

    def take(self, indices: Indices) -> Array:
        rows = np.asarray(self._stored.take(indices))
        if (rows == self._fill).any():
            raise ValueError(
                f"{self._what} holds {self._fill}, netCDF's mark for a missing {self.dtype.name}, and "
                "integers cannot be NaN. Pass masked=True to read it as floats, or masked=False if that is a "
                "true value."
            )
        return rows
