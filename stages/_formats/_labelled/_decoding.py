"""Stored values as xarray decodes them. Each batch is read by the format's fast way, and handed to it."""

import warnings
from collections.abc import Mapping
from functools import reduce
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..._data._columns import Array, Column, Indices, native
from ..._data._extras import require
from ..._data._variable import ArrayVariable, Pointwise, Variable

#: The attributes by which numbers mean something else than what is stored.
PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
#: The least and the greatest valid value, as they are meant before scaling. Either may be `None`.
Bounds = tuple[Any, Any]


def xarray() -> ModuleType:
    return require("xarray", extra="netcdf", needed_by="data with netCDF's or xarray's conventions")


def decoded(
    stored: Variable,
    attributes: Mapping[str, Any],
    what: str,
    *,
    dates: bool = False,
    fill: Any = None,
    bounds: Bounds = (None, None),
) -> Variable:
    """`stored` masked and unpacked, and with `dates`, its times decoded. If it needs none of it, itself.

    `fill` and `bounds` mask more than the attributes say.
    """
    if stored.dtype.kind not in "iuf" or not stored.shape:
        return stored
    settings: dict[str, Any] = {}
    for name in ("scale_factor", "add_offset"):
        if len(numbers := _numbers(attributes, name, what)) > 1:
            raise _unknown(what, f"the attribute {name} holds {len(numbers):,} numbers, but must be one")
        if numbers:
            settings[name] = numbers[0] if numbers[0].dtype.kind == "f" else np.float64(numbers[0])
    if (meant := meant_type(stored.dtype, attributes)).kind != stored.dtype.kind:
        settings["_Unsigned"] = "true" if meant.kind == "u" else "false"
    if str(attributes.get("dtype")) == "bool":
        settings["dtype"] = "bool"
    missing = _Missing(
        _marks(stored.dtype, meant, attributes, what) + [fill] * (fill is not None), meant, bounds
    )
    # xarray chooses a unit for each file's durations, so their numbers alone would not compare.
    is_time = " since " in str(attributes.get("units")) or "timedelta64" in str(attributes.get("dtype"))
    if dates and None not in stored.shape and is_time:
        calendar = {name: attributes[name] for name in ("units", "calendar") if name in attributes}
        if (found := _dates(stored, settings | calendar, missing)) is not None:
            return found
    return _Decoded(stored, settings, missing) if settings or missing.is_possible else stored


def meant_type(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    """netCDF-3 has no unsigned integers, so files that began there say `_Unsigned = "true"`."""
    word = attributes.get("_Unsigned")
    word = word.decode("latin-1") if isinstance(word, bytes) else str(word)
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, word.lower()), stored.kind)
    return np.dtype(f"{kind}{stored.itemsize}")


class _Missing(NamedTuple):
    """The stored values that stand for none. xarray has no bounds, and its masks double a read's time."""

    marks: list[Any]
    meant: np.dtype[Any]
    bounds: Bounds

    @property
    def is_possible(self) -> bool:
        return bool(self.marks) or any(bound is not None for bound in self.bounds)

    def among(self, rows: Array) -> Array:
        found = [rows == mark for mark in self.marks]
        for is_beyond, bound in zip((np.less, np.greater), self.bounds, strict=True):
            if bound is not None:
                found.append(is_beyond(rows.view(self.meant), bound))
        return reduce(np.logical_or, found) if found else np.zeros(rows.shape, bool)


class _Decoded(Pointwise):
    def __init__(self, stored: Variable, settings: Mapping[str, Any], missing: _Missing) -> None:
        super().__init__(stored)
        self._settings, self._missing = settings, missing
        # Any mark makes it choose a type that has NaN.
        marked = {**settings, "_FillValue": stored.dtype.type(0)} if missing.is_possible else settings
        self.dtype = _decode(np.zeros(0, stored.dtype), marked).dtype

    def take(self, indices: Indices) -> Column:
        rows = self._stored.take(indices)
        if isinstance(rows, np.ndarray):
            return self._meant(native(rows))
        return [self._meant(native(row)) for row in rows]

    def _meant(self, rows: Array) -> Array:
        values = (_decode(rows, self._settings) if self._settings else rows).astype(self.dtype, copy=False)
        if self._missing.is_possible:
            values[self._missing.among(rows)] = np.nan
        return values


def _decode(rows: Array, settings: Mapping[str, Any], times: Any = False) -> Array:
    library = xarray()
    variable = library.Variable("values", native(rows).reshape(-1), dict(settings))
    meant = library.conventions.decode_cf_variable(
        "", variable, decode_times=times, decode_timedelta=bool(times)
    )
    return np.asarray(meant.values).reshape(rows.shape)


def _dates(stored: Variable, settings: Mapping[str, Any], missing: _Missing) -> Variable | None:
    """`None` for units that make no dates, such as months of no fixed length."""
    length = stored.shape[0] or 0
    rows = np.asarray(stored.take(np.arange(length if len(stored.shape) == 1 else min(1, length))))
    try:
        with warnings.catch_warnings(action="ignore"):  # that it turns to cftime, or to a finer unit
            dates = _as_dates(rows, settings, missing, True)
    except (ValueError, OverflowError):
        require("cftime", extra="netcdf")  # Without it, xarray fails on other calendars in the same way.
        return None
    return ArrayVariable(dates) if len(stored.shape) == 1 else _Dates(stored, settings, missing, dates.dtype)


def _as_dates(rows: Array, settings: Mapping[str, Any], missing: _Missing, times: Any) -> Array:
    """A missing one is NaT, or among cftime's objects, `None`."""
    known = ~(missing.among(native(rows)) | np.isnan(rows))
    found = _decode(rows[known] if known.any() else np.zeros(1, rows.dtype), settings, times)
    dates = np.full(rows.shape, None, found.dtype)
    dates[known] = found
    return dates


class _Dates(Pointwise):
    def __init__(
        self, stored: Variable, settings: Mapping[str, Any], missing: _Missing, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(stored)
        self.dtype, self._settings, self._missing = dtype, settings, missing

    def take(self, indices: Indices) -> Array:
        coder = xarray().coders.CFDatetimeCoder(use_cftime=self.dtype.hasobject)
        return _as_dates(np.asarray(self._stored.take(indices)), self._settings, self._missing, coder)


def _marks(
    stored: np.dtype[Any], meant: np.dtype[Any], attributes: Mapping[str, Any], what: str
) -> list[Any]:
    """In the stored type: a float32 array cannot hold a float64 attribute's 1e20, and signs may differ."""
    marks = []
    for given in (*_numbers(attributes, "_FillValue", what), *_numbers(attributes, "missing_value", what)):
        with np.errstate(all="ignore"):
            mark = given.astype(stored.newbyteorder("="))
        if not np.isnan(given) and (stored.kind == "f" or given in (mark, mark.view(meant))):
            marks.append(mark)
    return list(dict.fromkeys(marks))


def _numbers(attributes: Mapping[str, Any], name: str, what: str) -> list[Any]:
    if (given := attributes.get(name)) is None:
        return []
    values = np.ravel(given)
    try:
        # Some writers store the number as text.
        return list(values if values.dtype.kind in "iuf" else values.astype(np.float64))
    except (ValueError, TypeError):
        raise _unknown(what, f"the attribute {name} is {given!r:.80}, which is not a number") from None


def _unknown(what: str, fault: str) -> ValueError:
    return ValueError(
        f"in {what}, {fault}, so the array's true values are unknown. Correct or remove the attribute."
    )
