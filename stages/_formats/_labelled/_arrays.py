"""A labelled array, and which of them are coordinates, and which dimension is time."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..._data._columns import Array
from ..._data._variable import Variable, Variables, members

_REFERENCES = ("coordinates", "bounds", "climatology", "grid_mapping")
#: As in CMIP, CORDEX and forecasts. Not the experiment, since a scenario continues the historical run.
_MEMBER = re.compile(
    r"(driving_(model_)?)?(variant_label|(ens(emble)?_?)?(member|reali[sz]ation)(_?(id|index|number))?)"
    r"|ensemble(_?(id|index|number))?|perturbation_?number|(driving_)?(source|model)_id"
)


class Labelled(NamedTuple):
    #: A name for each axis, which is empty if it has none.
    dimensions: tuple[str, ...]
    attributes: Mapping[str, Any]
    #: Given the axis that counts samples, the decoded values.
    open: Callable[[int], Variable]
    #: Whether it holds dates that need no decoding.
    has_dates: bool = False
    #: Reads its stored value, if it has just one.
    single: Callable[[], Any] | None = None


#: An array by its path, if there is one. It spares a listing, which may be slow or impossible.
Find: TypeAlias = Callable[[str], Labelled | None]


def columns_of(name: str, array: Labelled, dtype: np.dtype[Any]) -> dict[str, Labelled]:
    """The array, or its columns if it is structured."""
    if not dtype.names:
        return {name: array}

    @cache
    def columns(axis: int) -> Variables:
        return members(partial(array.open, axis), dtype, f"{name}/" if name else "")

    def column(path: str, axis: int) -> Variable:
        return columns(axis)[path]()

    return {path: array._replace(open=partial(column, path)) for path in columns(0)}


def described_by(path: str, attributes: Mapping[str, Any], kinds: tuple[str, ...] = _REFERENCES) -> list[str]:
    """The paths of the arrays that the attributes name as coordinates, their bounds or their projection."""
    found = []
    for kind in kinds:
        text = attributes.get(kind)
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        for word in text.replace(":", " ").split() if isinstance(text, str) else ():
            found += [posixpath.normpath(posixpath.join(posixpath.dirname(path), word)).lstrip("/"), word]
    return list(dict.fromkeys(found))


def with_units(
    path: str, dimensions: tuple[str, ...], attributes_at: Callable[[str], Mapping[str, Any] | None]
) -> Mapping[str, Any]:
    """An array's attributes. The bounds of a time have its units and calendar, and need not say so."""
    own = attributes_at(path) or {}
    if len(dimensions) != 2 or not dimensions[0] or "units" in own:
        return own
    time = attributes_at(owner := posixpath.join(posixpath.dirname(path), dimensions[0])) or {}
    if path not in described_by(owner, time, ("bounds",)):
        return own
    return {**{name: time[name] for name in ("units", "calendar") if name in time}, **own}


def data_arrays(arrays: Mapping[str, Labelled], groups: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Those that are not coordinates, or else all. `groups` has attributes, by a prefix such as `north/`."""
    attributes = {**groups, **{path: array.attributes for path, array in arrays.items()}}
    describing = {name for path, each in attributes.items() for name in described_by(path, each)}
    describing |= {path for path, array in arrays.items() if array.dimensions == (posixpath.basename(path),)}
    return [path for path in arrays if path not in describing] or list(arrays)


def coordinates_of(path: str, array: Labelled, find: Find) -> Iterator[tuple[str, Labelled]]:
    """First those that are named after a dimension, from the nearest group, then the auxiliary ones."""
    steps = path.split("/")[:-1]
    for dimension in filter(None, array.dimensions):
        for depth in range(len(steps), -1, -1):
            found = find("/".join([*steps[:depth], dimension]))
            if found and found.dimensions == (dimension,):
                yield dimension, found
                break
    for name in described_by(path, array.attributes, ("coordinates",)):
        if (found := find(name)) and found.dimensions and set(found.dimensions) <= set(array.dimensions):
            yield posixpath.basename(name), found


def single_coordinates(path: str, array: Labelled, find: Find) -> Iterator[str]:
    """Such as `member=3`, alike in whatever type it is stored. A date's number needs its units."""
    for name in described_by(path, array.attributes, ("coordinates",)):
        if (found := find(name)) and found.single and set(found.dimensions).isdisjoint(array.dimensions):
            units = found.attributes.get("units", "") if holds_dates(found) else ""
            yield f"{posixpath.basename(name)}={_text(found.single())}{units}"


def member_marks(attributes: Mapping[str, Any]) -> list[str]:
    """The global attributes that say which run a file is of. Others, such as `history`, differ within one."""
    return [f"{x}={_text(value)}" for x, value in attributes.items() if _MEMBER.fullmatch(str(x).lower())]


def _text(value: Any) -> str:
    if isinstance(value, list):  # JSON's may be ragged
        return "".join(map(_text, value))
    return "".join(f"{x:.7g}" if isinstance(x, np.floating) else str(x) for x in np.asarray(value).flat)


def holds_dates(array: Labelled) -> bool:
    return array.has_dates or " since " in str(array.attributes.get("units"))


def time_dimensions(dimensions: list[str], coordinates: Mapping[str, Labelled]) -> list[str]:
    """By their coordinates or their name. An auxiliary date, such as each station's first, makes none."""

    def is_time(name: str) -> bool:
        if (own := coordinates.get(name)) is None:
            return name.lower() == "time"
        said = str(own.attributes.get("axis")) == "T" or str(own.attributes.get("standard_name")) == "time"
        return said or name.lower() == "time" or holds_dates(own)

    return [name for name in dimensions if is_time(name)]


def values_of(variable: Variable) -> Array:
    return np.asarray(variable.take(np.arange(variable.shape[0] or 0)))
