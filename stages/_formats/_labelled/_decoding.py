"""Stored values as xarray decodes them. Each batch is read by the format's fast way, and handed to it."""

import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from ..._data._columns import Array, Column, Indices, native
from ..._data._extras import require
from ..._data._variable import ArrayVariable, Derived, Variable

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
    marks = _marks(stored.dtype, meant, attributes, what)
    others = marks[1:] + ([] if fill is None else [fill])
    if marks or (others and meant.kind != "f"):
        settings["_FillValue"] = marks[0] if marks else others.pop()
        # xarray looks for the mark only after converting to the scale's type, which must therefore hold it.
        is_long = meant.kind != "f" and abs(int(settings["_FillValue"].view(meant))) > 2**24
        if is_long and "scale_factor" in settings:
            settings["scale_factor"] = np.float64(settings["scale_factor"])
    if others or any(bound is not None for bound in bounds):  # xarray has no bounds, and warns of two marks.
        stored = _Marked(stored, meant, settings.get("_FillValue", np.nan), others, bounds)
    if str(attributes.get("dtype")) == "bool":
        settings["dtype"] = "bool"
    if dates and " since " in str(attributes.get("units")):
        calendar = {name: attributes[name] for name in ("units", "calendar") if name in attributes}
        if (found := _dates(stored, settings | calendar)) is not None:
            return found
    return _Decoded(stored, settings) if settings else stored


def meant_type(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    """netCDF-3 has no unsigned integers, so files that began there say `_Unsigned = "true"`."""
    word = attributes.get("_Unsigned")
    word = word.decode("latin-1") if isinstance(word, bytes) else str(word)
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, word.lower()), stored.kind)
    return np.dtype(f"{kind}{stored.itemsize}")


class _Decoded(Derived):
    def __init__(self, stored: Variable, settings: Mapping[str, Any], times: Any = False) -> None:
        super().__init__(stored)
        self._settings, self._times = settings, times
        self.dtype = self.decode(np.zeros(0 if times is False else 1, stored.dtype)).dtype

    def take(self, indices: Indices) -> Column:
        rows = self._stored.take(indices)
        return self.decode(rows) if isinstance(rows, np.ndarray) else [self.decode(row) for row in rows]

    def decode(self, rows: Array) -> Array:
        return _decode(rows, self._settings, self._times)


def _decode(rows: Array, settings: Mapping[str, Any], times: Any) -> Array:
    library = xarray()
    variable = library.Variable("values", native(rows).reshape(-1), dict(settings))
    meant = library.conventions.decode_cf_variable("", variable, decode_times=times, decode_timedelta=False)
    return np.asarray(meant.values).reshape(rows.shape)


def _dates(stored: Variable, settings: Mapping[str, Any]) -> Variable | None:
    """`None` for units that make no dates, such as months of no fixed length."""
    length = stored.shape[0] or 0
    rows = np.asarray(stored.take(np.arange(length if len(stored.shape) == 1 else min(1, length))))
    if not rows.size:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # that it turns to cftime, or to a finer unit
            dates = _decode(rows, settings, True)
    except (ValueError, OverflowError) as error:
        if "cftime" in str(error):
            require("cftime", extra="netcdf")
        return None
    if len(stored.shape) == 1:
        return ArrayVariable(dates)
    return _Decoded(stored, settings, xarray().coders.CFDatetimeCoder(use_cftime=dates.dtype.hasobject))


class _Marked(Derived):
    """With `mark` in place of the `others`, and of whatever is out of bounds."""

    def __init__(
        self, stored: Variable, meant: np.dtype[Any], mark: Any, others: list[Any], bounds: Bounds
    ) -> None:
        super().__init__(stored)
        self.dtype, self._meant, self._mark = stored.dtype, meant, mark
        self._others, self._bounds = others, bounds

    def take(self, indices: Indices) -> Column:
        rows = self._stored.take(indices)
        return self._marked(rows) if isinstance(rows, np.ndarray) else [self._marked(row) for row in rows]

    def _marked(self, rows: Array) -> Array:
        rows = native(rows)
        for other in self._others:
            rows[rows == other] = self._mark
        for is_beyond, bound in zip((np.less, np.greater), self._bounds, strict=True):
            if bound is not None:
                rows[is_beyond(rows.view(self._meant), bound)] = self._mark
        return rows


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
