"""The reader of labelled arrays, with its samples along one dimension."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ..._data._axes import Dimension, axis_of, to_front
from ..._data._columns import Array, Indices
from ..._data._extras import require
from ..._data._grids import Axes
from ..._data._named import Fields, NamedReader, wanted_names
from ..._data._reader import listed
from ..._data._series import Series
from ..._data._variable import Box, Variable
from ._arrays import (
    Find,
    Labelled,
    coordinates_of,
    described_by,
    holds_dates,
    member_marks,
    single_coordinates,
    time_dimensions,
    values_of,
)

NO_COORDINATES = "coordinates=False reads these arrays as version 0.1 did"
_GREGORIAN = ("standard", "gregorian", "proleptic_gregorian")
_SPACE = re.compile(r"[xy]|r?(lat|lon)(itude|gitude)?|.*lev(el)?|depth|isobaric.*", re.I)


class LabelledReader(NamedReader):
    """Besides its fields, it has what is needed to join it to others. With no `grid`, it joins as it is."""

    def __init__(
        self,
        source: str,
        arrays: Mapping[str, Variable],
        chosen: Fields,
        grid: Mapping[str, Variable] | None,
        series: Series,
        earlier_reading: tuple[str, ...],
    ) -> None:
        super().__init__(source, {name: partial(arrays.__getitem__, name) for name in arrays}, chosen)
        self.arrays, self.chosen, self.grid = arrays, chosen, grid
        self._series, self.earlier_reading = series, earlier_reading

    def series(self) -> Series:
        return self._series.with_gaps()

    def axes(self) -> Axes:
        if self.grid is None:
            return {}
        labels = {name: values_of(each) for name, each in self.grid.items() if len(each.shape) == 1}
        return {
            field: [
                (dimension, labels.get(dimension))
                for name in wanted_names({field: names})
                for dimension in (self.arrays[name].dimensions or ())[1:]
            ]
            for field, names in self.chosen.items()
        }

    @property
    def start(self) -> tuple[str, float] | None:
        """The unit of its times, and the first of them."""
        times = self._series.times
        return None if times is None or np.isnan(times).all() else (self._series.unit, np.nanmin(times))

    def with_arrays(self, arrays: Mapping[str, Variable]) -> "LabelledReader":
        notes = tuple(dict.fromkeys([*self.earlier_reading, NO_COORDINATES]))
        return LabelledReader(self.source, arrays, self.chosen, self.grid, self._series, notes)


def labelled_reader(
    source: str,
    arrays: Mapping[str, Labelled],
    data: Sequence[str],
    fields: Fields | None,
    attributes: Mapping[str, Any],
    *,
    dimension: Dimension,
    coordinates: bool,
    find: Find | None = None,
) -> NamedReader:
    """`data` names the default fields, and `attributes` are global. `find` finds what `arrays` may lack."""
    if any(any(arrays[name].dimensions) for name in data):  # Single values then describe the others.
        data = [name for name in data if arrays[name].dimensions]
    names = data if fields is None else wanted_names(fields)
    if not names or not set(names) <= set(arrays):  # It says what is missing.
        return NamedReader(source, {name: partial(array.open, 0) for name, array in arrays.items()}, fields)
    used, find = {name: arrays[name] for name in names}, cache(find or arrays.get)
    labels: dict[str, Labelled] = {}
    for name, array in used.items() if coordinates else ():
        labels = dict(coordinates_of(name, array, find)) | labels
    dimensions = list(dict.fromkeys(name for array in used.values() for name in array.dimensions))
    times = time_dimensions(dimensions, labels) if coordinates else []
    by_default = dimension is None
    if by_default and times and not _is_series_per_sample(used, times[0], labels, fields):
        dimension = times[0]
    if dimension is None and coordinates:
        _check_no_snapshot(source, used, find)
    if isinstance(dimension, str):
        _check_one_time(source, used, dimension, times)
    if fields is None:
        if dimension is None:
            _check_first_dimensions(source, used)
        # What lacks the dimension, such as a map of the land, has no row per sample.
        used = {name: array for name, array in used.items() if dimension in array.dimensions} or used
    variables = _opened(source, used, dimension)
    along = {each.dimensions[0] if each.dimensions else "" for each in variables.values()}
    grid = {
        name: x.open(0) for name, x in labels.items() if along.isdisjoint(x.dimensions) and "" not in along
    }
    series = _series(along.pop(), times, labels) if len(along) == 1 else Series()
    if series.times is not None:
        singles = {x for name, array in used.items() for x in single_coordinates(name, array, find)}
        series = series._replace(
            scale="\n".join([series.scale, *sorted(singles.union(member_marks(attributes)))])
        )
    moved = by_default and any(array.dimensions[:1] not in ((dimension,), ()) for array in used.values())
    dated = any(variables[name].dtype.kind in "mMO" and not x.has_dates for name, x in used.items())
    notes = [NO_COORDINATES] * bool((moved and dimension is not None) or dated)
    notes += [note for variable in variables.values() for note in variable.earlier_reading]
    chosen = {name: name for name in used} if fields is None else fields
    return LabelledReader(
        source, variables, chosen, grid if coordinates else None, series, tuple(dict.fromkeys(notes))
    )


def _is_series_per_sample(
    used: Mapping[str, Labelled], time: str, labels: Mapping[str, Labelled], fields: Fields | None
) -> bool:
    """As with recordings (sample, time) beside a target for each, or an array whose axes have no names."""
    firsts = {array.dimensions[:1] for array in used.values()}
    if ("",) in firsts:
        return True
    beside = [name for name, array in used.items() if len(firsts) == 1 and time not in array.dimensions]
    dated = time in labels and holds_dates(labels[time])
    targets = wanted_names({name: (fields or {}).get(name, name) for name in ("labels", "responses")})
    return any(name in targets or (not dated and len(used[name].dimensions) == 1) for name in beside)


def _check_first_dimensions(source: str, used: Mapping[str, Labelled]) -> None:
    """A map of 12 latitudes is as long as a list of 12 stations, and has nothing to do with it."""
    along: dict[str, list[str]] = {}
    for name, array in used.items():
        if array.dimensions and array.dimensions[0]:
            along.setdefault(array.dimensions[0], []).append(name)
    if len(along) > 1:
        found = "; ".join(f"{dimension!r} in {listed(names)}" for dimension, names in along.items())
        raise ValueError(
            f"the arrays in {source} differ in their first dimension ({found}), so their rows are not the "
            "same samples. Choose those of one, with open_data(..., fields=...), or name it with dimension=."
        )


def _check_no_snapshot(source: str, used: Mapping[str, Labelled], find: Find) -> None:
    for name, array in used.items():
        if len(array.dimensions) > 1 and _SPACE.fullmatch(first := array.dimensions[0]):
            for time in described_by(name, array.attributes, ("coordinates",)):
                if (found := find(time)) and not found.dimensions and holds_dates(found):
                    raise ValueError(
                        f"{name!r} in {source} is a map at a single {time!r}, so its samples would be rows "
                        f"along {first!r}. Give open_data xarray.open_mfdataset(paths, combine='nested', "
                        f"concat_dim={time!r}), or pass dimension={first!r} if they are."
                    )


def _check_one_time(source: str, used: Mapping[str, Labelled], dimension: str, times: list[str]) -> None:
    for name, array in used.items() if dimension in times else ():
        if dimension not in array.dimensions and (other := set(times) & set(array.dimensions)):
            raise ValueError(
                f"{name!r} in {source} lies along the time {listed(other)}, and the samples along "
                f"{dimension!r}, so its rows are not theirs. Leave it out, with open_data(..., fields=...)."
            )


def _opened(source: str, used: Mapping[str, Labelled], dimension: Dimension) -> dict[str, Variable]:
    def along(name: str) -> Variable:
        names = used[name].dimensions
        axis = axis_of(f"{name!r} in {source}", dimension, len(names), names)
        variable = used[name].open(axis)
        if len(set(filter(None, names))) == len(variable.shape) > 0:
            variable.dimensions = to_front(names, axis)
        return variable

    found = {name: along(name) for name, array in used.items() if dimension in array.dimensions}
    length = next((variable.shape[0] for variable in found.values()), None)
    for name, array in used.items():
        if name not in found:
            is_static = length is not None and array.dimensions and all(array.dimensions)
            found[name] = _Static(array, str(dimension), length or 0) if is_static else along(name)
    return {name: found[name] for name in used}


class _Static(Variable):
    """An array that lacks the samples' dimension, and so is the same for each."""

    is_static = True

    def __init__(self, array: Labelled, dimension: str, length: int) -> None:
        self._whole = whole = array.open(0)
        self.shape, self.dtype = (length, *whole.shape), whole.dtype
        self.dimensions, self.on_storage = (dimension, *array.dimensions), whole.on_storage

    def take(self, indices: Indices) -> Array:
        return np.repeat(values_of(self._whole)[np.newaxis], len(indices), axis=0)

    def take_box(self, indices: Indices, box: Box) -> Array:
        lines = np.r_[box[0]]
        values = self._whole.take_box(lines, box[1:]) if box[1:] else np.asarray(self._whole.take(lines))
        return np.repeat(values[np.newaxis], len(indices), axis=0)

    def chunk_shape(self) -> tuple[int, ...]:
        return ((self._whole.chunk_rows or 0) * self._whole.whole_chunks, *self._whole.chunk_shape())


def _series(dimension: str, times: list[str], labels: Mapping[str, Labelled]) -> Series:
    """The dimension's own times, or else auxiliary dates along it."""
    own = [labels[dimension]] if dimension in times and dimension in labels else []
    dated = [x for x in (*own, *labels.values()) if x.dimensions == (dimension,) and holds_dates(x)]
    if not (found := dated or own):
        return Series()
    values, scale = values_of(found[0].open(0)), str(found[0].attributes.get("units", "numbers"))
    if values.dtype.kind in "mM":
        scale = _GREGORIAN[0] if values.dtype.kind == "M" else "durations"
        exact = values.astype(f"{values.dtype.kind}8[us]")
        values = np.where(np.isnat(exact), np.nan, exact.astype(np.int64))
    elif values.dtype.hasobject and (known := np.array([hasattr(x, "calendar") for x in values])).any():
        dates, values = values[known], np.full(len(values), np.nan)
        calendar, cftime = dates[0].calendar, require("cftime", extra="netcdf")
        values[known] = cftime.date2num(dates, "microseconds since 1970-01-01", calendar)
        scale = _GREGORIAN[0] if calendar in _GREGORIAN else calendar
    return Series(times=values.astype(np.float64), scale=scale) if values.dtype.kind in "iuf" else Series()
