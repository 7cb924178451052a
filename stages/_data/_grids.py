"""Whether two arrays have the same places in the same cells."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ._columns import Array, Indices

#: For each field, the axes of its arrays but for the samples': each one's name, and its labels if it has any.
Axes: TypeAlias = Mapping[str, Sequence[tuple[str, Array | None]]]
#: The shortest side of a map. Boxes, key points and poses have a shorter one.
LEAST_SIDE = 5


def are_same(one: Array, other: Array) -> bool:
    """One file may have float32 where another has float64."""
    if one.shape != other.shape or not {one.dtype.kind, other.dtype.kind} <= set("iuf"):
        return bool(one.tolist() == other.tolist())
    rounding = 2e-7 * np.nanmax(np.abs(one), initial=0) if "f" in (one.dtype.kind, other.dtype.kind) else 0
    return bool(np.allclose(one, other, rtol=0, atol=rounding, equal_nan=True))


def places_of(name: str, own: Array, wanted: Array) -> Indices | None:
    """Where each wanted label of a dimension is, if they are the same ones."""
    if own.shape != wanted.shape:
        return None
    if name.lower().startswith("lon") and {own.dtype.kind, wanted.dtype.kind} <= set("iuf"):
        own, wanted = own % np.float64(360), wanted % np.float64(360)
    places = own.argsort(kind="stable")[wanted.argsort(kind="stable").argsort()]
    return places if are_same(own[places], wanted) else None


def are_opposed(one: Array, other: Array) -> bool:
    return _direction(one) * _direction(other) < 0


def _direction(labels: Array) -> int:
    if labels.dtype.kind not in "iuf" or len(labels) < 2:
        return 0
    return int((labels[1:] > labels[:-1]).all()) - int((labels[1:] < labels[:-1]).all())


def shown(labels: Array) -> str:
    return np.array2string(labels.ravel(), threshold=6, edgeitems=2, max_line_width=200)


def check_alike(first: Axes, second: Axes) -> None:
    """Readers may show different places, but not the same ones in another order, nor mirrored."""
    for field in (field for field in first if field in second):
        names = [[name for name, _ in axes[field]] for axes in (first, second)]
        if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
            raise _unlike(f"the field {field!r} lies along {names[0]} in one reader and {names[1]}")
        for (name, one), (_, other) in zip(first[field], second[field], strict=False):
            _check_order(name, one, other)


def check_beside(parts: Sequence[Axes]) -> None:
    """The same for different fields, whose axes are matched by name."""
    seen: dict[str, Array | None] = {}
    for name, labels in (axis for part in parts for axes in part.values() for axis in axes):
        _check_order(name, seen.setdefault(name, labels), labels)


def _check_order(name: str, one: Array | None, other: Array | None) -> None:
    if one is not None and other is not None and not are_same(one, other):
        places = places_of(name, other, one)
        if are_opposed(one, other) if places is None else (np.diff(places) < 0).any():
            raise _unlike(f"the coordinate {name!r} is {shown(one)} in one reader and {shown(other)}")


def _unlike(difference: str) -> ValueError:
    return ValueError(
        f"{difference} in another, so their cells are in different orders. Align them with xarray, or give "
        "files with the same fields to one open_data. To join them as they are, pass it coordinates=False."
    )
