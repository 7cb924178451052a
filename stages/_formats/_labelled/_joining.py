"""Several files in the order of their times, and on one grid."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

import numpy as np

from ..._data._axes import Turned
from ..._data._columns import Array, Indices
from ..._data._grids import are_opposed, are_same, places_of, shown
from ..._data._reader import Reader
from ..._data._variable import Derived, Variable
from ._arrays import values_of
from ._masks import glimpse
from ._reader import LabelledReader

T = TypeVar("T")

_AS_THEY_ARE = "To join the files as they are, pass coordinates=False."


def lined_up(
    paths: Sequence[T], readers: Sequence[Reader], open_whole: Callable[[T], Reader]
) -> tuple[Sequence[T], Sequence[Reader]]:
    """Both in the order of the readers' times, and each reader on the grid of the first."""
    labelled = [
        reader for reader in readers if isinstance(reader, LabelledReader) and reader.grid is not None
    ]
    if len(readers) < 2 or len(labelled) < len(readers):
        return paths, readers
    order = _order(labelled)
    for run in _runs(labelled):
        _check_no_overlap(run)
        _check_no_copies(run, lambda reader: open_whole(paths[readers.index(reader)]))
    first, *others = (labelled[place] for place in order)
    if order != sorted(order):
        first = first.with_arrays(first.arrays)
    grid = {name: _labels(coordinate) for name, coordinate in (first.grid or {}).items()}
    return [paths[place] for place in order], [first, *(_aligned(other, first, grid) for other in others)]


def _order(readers: Sequence[LabelledReader]) -> list[int]:
    """Files that begin together, as an ensemble's members do, keep the order in which they were given."""
    starts = {place: start for place, reader in enumerate(readers) if (start := reader.start)}
    scales = {scale: readers[place].source for place, (scale, _) in starts.items()}
    if len(scales) > 1:
        found = " and ".join(f"{scale!r} in {source}" for scale, source in list(scales.items())[:2])
        raise ValueError(
            f"the files' times differ in their calendar or unit ({found}), so they have no order. "
            f"Convert them, as with xarray's convert_calendar. {_AS_THEY_ARE}"
        )
    places = list(range(len(readers)))
    if len(set(starts.values())) < sum(len(reader) > 0 for reader in readers):
        return places
    return sorted(places, key=lambda place: (place not in starts, starts.get(place)))


def _runs(readers: Sequence[LabelledReader]) -> list[list[LabelledReader]]:
    """Those with times, by their marks. Tools drop attributes, so one that a file lacks tells nothing."""
    marks = {
        x: dict(line.partition("=")[::2] for line in x.series().scale.split("\n")) for x in readers if x.start
    }
    names = sorted(name for name in next(iter(marks.values()), ()) if all(name in x for x in marks.values()))
    runs: dict[tuple[str, ...], list[LabelledReader]] = {}
    for reader, own in marks.items():
        runs.setdefault(tuple(own[name] for name in names), []).append(reader)
    return list(runs.values())


def _check_no_overlap(readers: Sequence[LabelledReader]) -> None:
    """Files that begin together may be members or simulations, and the longest stands for them."""
    timed = {x.start: x for x in sorted(readers, key=len) if x.start}
    for one, other in pairwise(timed[key] for key in sorted(timed)):
        ours, theirs = one.series().times, other.series().times
        assert ours is not None and theirs is not None
        if count := len(np.intersect1d(ours, theirs)):
            raise ValueError(
                f"{one.source} and {other.source} have {count:,} of their times in common, which would count "
                "twice. Leave one out, or cut it with xarray's sel. If their rows are different samples, as "
                f"two forecasts' are, open each alone and concat them. {_AS_THEY_ARE}"
            )


def _check_no_copies(readers: list[LabelledReader], open_whole: Callable[[LabelledReader], Reader]) -> None:
    """Simulations may share their first row and their inputs, so the later rows of all arrays decide."""
    for suspects in _alike(readers, rows=2):
        with suppress(ValueError):  # If the other arrays do not open together, the chosen ones must tell.
            wholes = [open_whole(x) for x in suspects]
            suspects = [x for x in wholes if isinstance(x, LabelledReader) and x.start] or suspects
        for first, *others in _alike(suspects, rows=np.inf):
            raise ValueError(
                f"{first.source} and {min(others, key=len).source} have the same values at the same times, "
                "wherever they were compared. A copy would count twice and leak across a split: leave one "
                "out. If they do differ, open each alone and concat them."
            )


def _alike(readers: list[LabelledReader], rows: float, row: int = -1) -> Iterator[list[LabelledReader]]:
    """Groups that begin together and agree for so many `rows`, or until one ends, in growing steps."""
    groups: dict[object, list[LabelledReader]] = {}
    for x in readers:
        values = [_digest(x.arrays[name], row) for name in sorted(x.arrays) if row >= 0]
        groups.setdefault((x.start, *values), []).append(x)
    for group in (each for each in groups.values() if len(each) > 1):
        last = int(min(rows, *map(len, group))) - 1
        yield from _alike(group, rows, min(row + 1 + max(row, 0) // 16, last)) if row < last else [group]


def _digest(array: Variable, row: int) -> int:
    values = glimpse(array, np.array([row]))
    if values.dtype.kind in "iuf":  # A copy may have other types.
        values = values.astype(np.float64)
    return hash(str(values.tolist()) if values.dtype.kind in "OT" else values.tobytes())


def _labels(coordinate: Variable) -> Array:
    """Of a curved grid, the first row tells enough."""
    if len(coordinate.shape) == 1 or not coordinate.shape[0]:
        return values_of(coordinate)
    return np.asarray(coordinate.take(np.zeros(1, np.int64)))


def _aligned(reader: LabelledReader, first: LabelledReader, grid: Mapping[str, Array]) -> Reader:
    dimensions = _counterparts(reader, first)
    places: dict[str, Indices] = {}
    # Those of dimensions come first. Once one is reordered, the auxiliary ones differ too, and rightly.
    for name, coordinate in sorted((reader.grid or {}).items(), key=lambda item: item[0] not in dimensions):
        if (wanted := grid.get(dimensions.get(name, name))) is None:
            continue
        own = _labels(coordinate)
        if are_same(own, wanted) or (places and name not in dimensions):
            continue
        if name in dimensions and (found := places_of(name, own, wanted)) is not None:
            places[name] = found
        elif reader.start and first.start:
            raise ValueError(
                f"the coordinate {name!r} is {shown(wanted)} in {first.source} and {shown(own)} in "
                f"{reader.source}, so the same cell would be different places. Put them on one grid, as with "
                f"xarray's interp_like. {_AS_THEY_ARE}"
            )
        elif name in dimensions and are_opposed(own, wanted):  # tiles of different places
            places[name] = np.arange(len(own))[::-1]
    arrays = {
        name: _like(array, first.arrays.get(name), dimensions, places)
        for name, array in reader.arrays.items()
    }
    return reader if arrays == reader.arrays else reader.with_arrays(arrays)


def _counterparts(reader: LabelledReader, first: LabelledReader) -> dict[str, str]:
    """What `first` calls each of the reader's dimensions. Those that were renamed are matched in order."""
    found: dict[str, str] = {}
    for name, array in reader.arrays.items():
        own, wanted = array.dimensions, first.arrays[name].dimensions if name in first.arrays else None
        if not own or not wanted or len(own) != len(wanted):
            continue
        if own[0] in wanted[1:] or wanted[0] in own[1:]:
            raise ValueError(
                f"{name!r} lies along {wanted} in {first.source} and {own} in {reader.source}, so its "
                f"samples would be different things. Name their dimension with dimension=. {_AS_THEY_ARE}"
            )
        renamed = (each for each in wanted[1:] if each not in own)
        found |= {each: each if each in wanted else next(renamed) for each in own[1:]}
    return found


def _like(
    array: Variable, model: Variable | None, dimensions: Mapping[str, str], places: Mapping[str, Indices]
) -> Variable:
    own, wanted = array.dimensions, model and model.dimensions
    if not own or not wanted or {dimensions.get(name) for name in own[1:]} != set(wanted[1:]):
        return array
    for axis, name in enumerate(own):
        if name in places:
            array = _Reordered(array, axis, places[name])
    axes = {dimensions[name]: axis for axis, name in enumerate(own[1:], 1)}
    order = [0, *(axes[name] for name in wanted[1:])]
    if order != sorted(order):
        array = Turned(array, order)
    array.dimensions = wanted
    return array


class _Reordered(Derived):
    def __init__(self, stored: Variable, axis: int, places: Indices) -> None:
        super().__init__(stored)
        self.dtype, self._axis, self._places = stored.dtype, axis, places

    def take(self, indices: Indices) -> Array:
        return np.take(self._stored.take(indices), self._places, self._axis)
