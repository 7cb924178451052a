"""What netCDF and xarray have in common: named dimensions, marks for missing values, and packed floats."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._data._columns import Array, Column, Indices
from .._data._reader import listed
from .._data._variable import Derived, Variable


def check_first_dimensions(source: str, dimensions: Mapping[str, Sequence[object]]) -> None:
    """A map of 12 latitudes is as long as a series of 12 months, and has nothing to do with it."""
    along: dict[str, list[str]] = {}
    for array, names in dimensions.items():
        if names and names[0]:
            along.setdefault(str(names[0]), []).append(array)
    if len(along) > 1:
        found = "; ".join(f"{dimension!r} in {listed(arrays)}" for dimension, arrays in along.items())
        raise ValueError(
            f"the arrays in {source} differ in their first dimension ({found}), so their rows are not the "
            "same samples. Choose those of one, with open_data(..., fields=...)."
        )


def unpacked(variable: Variable, attributes: Mapping[str, Any]) -> Variable:
    """`variable` with `_FillValue` and `missing_value` as NaN, then times `scale_factor` plus `add_offset`.

    Values and types are those that xarray gives. A variable that needs none of it is returned as it is.
    """
    if variable.dtype.kind not in "iuf":
        return variable
    marks = [mark for name in ("_FillValue", "missing_value") for mark in _numbers(attributes, name)]
    marks = [mark for mark in marks if not np.isnan(mark)]
    scale, offset = _number(attributes, "scale_factor"), _number(attributes, "add_offset")
    meant = _meant_type(variable.dtype, attributes.get("_Unsigned"))
    if not marks and scale is None and offset is None and meant == variable.dtype:
        return variable
    return _Unpacked(variable, meant, marks, scale, offset)


class _Unpacked(Derived):
    def __init__(
        self, stored: Variable, meant: np.dtype[Any], marks: list[Any], scale: Any, offset: Any
    ) -> None:
        super().__init__(stored)
        self.dtype = meant.newbyteorder("=")
        if marks or scale is not None or offset is not None:
            self.dtype = _float_type(self.dtype, scale, offset)
        if stored.dtype.kind == "f":  # A float32 array cannot hold a float64 attribute's 1e20 exactly.
            with np.errstate(over="ignore"):
                marks = [stored.dtype.type(mark) for mark in marks]
        self._meant, self._marks = meant, marks
        self._scale, self._offset = scale, offset

    def take(self, indices: Indices) -> Column:
        rows = self._stored.take(indices)
        return self._unpack(rows) if isinstance(rows, np.ndarray) else [self._unpack(row) for row in rows]

    def _unpack(self, stored: Array) -> Array:
        meant = stored if stored.dtype.kind == self._meant.kind else stored.astype(self._meant)
        values = meant.astype(self.dtype)
        for mark in self._marks:
            values[stored == mark] = np.nan
            if meant is not stored:  # Writers give the mark with either sign.
                values[meant == mark] = np.nan
        if self._scale is not None:
            values *= self._scale
        if self._offset is not None:
            values += self._offset
        return values


def _meant_type(stored: np.dtype[Any], unsigned: Any) -> np.dtype[Any]:
    """netCDF-3 has no unsigned integers, so files that began there say `_Unsigned = "true"`."""
    word = unsigned.decode("latin-1") if isinstance(unsigned, bytes) else str(unsigned)
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, word))
    return stored if kind is None else np.dtype(f"{kind}{stored.itemsize}")


def _float_type(stored: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    if scale is None and offset is None:
        return np.promote_types(stored, np.float16 if stored.kind == "f" else np.float32)
    single = isinstance(scale, np.float32)
    if offset is not None:
        wide = stored.kind in "iu" and stored.itemsize == 4
        single = single and isinstance(offset, np.float32) and not wide
    return np.dtype(np.float32 if single else np.float64)


def _numbers(attributes: Mapping[str, Any], name: str) -> list[Any]:
    given = attributes.get(name)
    if given is None:
        return []
    values = np.ravel(given)
    try:
        # Some writers store the number as text.
        return list(values if values.dtype.kind in "iuf" else values.astype(np.float64))
    except (ValueError, TypeError):
        raise ValueError(
            f"the attribute {name} is {given!r:.80}, which is not a number, so the array's true values "
            "are unknown. Correct or remove the attribute."
        ) from None


def _number(attributes: Mapping[str, Any], name: str) -> Any:
    values = _numbers(attributes, name)
    if len(values) > 1:
        raise ValueError(
            f"the attribute {name} holds {len(values):,} numbers, but must be one, so the array's true "
            "values are unknown. Correct or remove the attribute."
        )
    return values[0] if values else None
