"""Several readers as one: `concat` and `merge`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from .._data._columns import Indices, type_name
from .._data._grids import Axes, check_alike, check_beside
from .._data._packing import check_digits
from .._data._parcel import Form, Mould
from .._data._reader import Field, Reader, chunks_of
from .._data._rows import Rows, has_read, interleave
from .._data._series import Series, check_same_times, in_turn
from ._view import View, as_reader, axes_of, fields_of, narrowed, series_of

_PIXELS = {"uint8", "uint16"}


class Concat(View):
    keeps_samples_whole = True

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self._by_sample = all(map(_gives_whole_samples, parts))
        self._first_seen: tuple[bool, dict[str, str]] | None = None
        self._starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)
        described = [fields for part in parts if (fields := fields_of(part)) is not None]
        common = reduce(_common_fields, described) if described else {}
        self._dtypes = {name: field.dtype for name, field in common.items()}
        if len(described) == len(parts):
            self.fields, self.packed = common, parts[0].packed
            if other := next(
                (part.packed for part in parts if part.packed and part.packed != self.packed), None
            ):
                raise ValueError(
                    f"one reader's fields are packed at the points {self.packed} and another's at {other}, "
                    "so the same column would mean different things"
                )
        chunks = [
            (chunks_of(part), start) for part, start in zip(parts, self._starts, strict=False) if len(part)
        ]
        if shifted := [starts + start for starts, start in chunks if starts is not None]:
            self.chunks = np.concatenate(shifted) if len(shifted) == len(chunks) else None

    def __len__(self) -> int:
        return int(self._starts[-1])

    def series(self) -> Series:
        return in_turn([series_of(part) for part in self.parts], np.diff(self._starts).tolist())

    def axes(self) -> Axes:
        return next(filter(None, map(axes_of, self.parts)), {})

    def narrowed(self) -> Reader | None:
        parts = list(map(narrowed, self.parts))
        return None if None in parts else Concat(parts)

    def places(self, indices: Indices) -> Indices:
        return self._starts.searchsorted(indices, side="right") - 1

    def route(self, indices: Indices) -> list[tuple[Any, Indices]]:
        places = self.places(indices)
        return [
            (self.parts[place], indices[places == place] - self._starts[place])
            for place in np.unique(places).tolist()
        ]

    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        if not self._by_sample:
            answers = [self._checked(self._cast(answer.stacked())) for answer in answers]
        return interleave(answers, self.places(indices))

    def _checked(self, answer: Rows) -> Rows:
        """Users' readers say nothing of themselves, so each answer is held against the first."""
        kinds = {name: str(getattr(x, "dtype", "")) for name, x in answer.columns.items()}
        seen = (answer.form.base is Form.TUPLE, kinds)
        first = self._first_seen = self._first_seen or seen
        _check_names(first[1], kinds)
        if first[0] != seen[0]:
            raise ValueError("one concatenated reader gives tuples and another does not; give both one form")
        for name, kind in kinds.items():
            if kind and first[1][name] not in (kind, ""):
                raise ValueError(
                    f"the field {name!r} is {first[1][name]} in one reader and {kind} in another, "
                    "so its type would change from batch to batch; give both one type"
                )
        return answer

    def _cast(self, answer: Rows) -> Rows:
        """A field has one type, and a batch one class, whichever parts it comes from."""
        columns, form = dict(answer.columns), answer.form
        for name, dtype in self._dtypes.items():
            if isinstance(column := columns.get(name), np.ndarray):
                check_digits(column, dtype, f"the field {name!r}", "Give it one type in all the parts.")
                columns[name] = column.astype(dtype, copy=False)
        return Rows(columns, form._replace(example=None) if isinstance(form, Mould) else form)


def _gives_whole_samples(reader: Any) -> bool:
    if isinstance(reader, View) and reader.keeps_samples_whole:
        return all(map(_gives_whole_samples, reader.parts))
    return not has_read(reader)


def _check_names(first: Mapping[str, object], second: Mapping[str, object]) -> None:
    if first.keys() != second.keys():
        raise ValueError(
            f"one reader has the fields {list(first)} and another {list(second)}, so they cannot be "
            "concatenated. Give them the same names with open_data(..., fields=...)."
        )


def _common_fields(first: Mapping[str, Field], second: Mapping[str, Field]) -> Mapping[str, Field]:
    _check_names(first, second)
    common = {}
    for name, one in first.items():
        other = second[name]
        if one.shape != other.shape:
            raise ValueError(
                f"the field {name!r} has samples of shape {one.shape} in one reader and {other.shape} in "
                "another, so they cannot be concatenated"
            )
        if one.classes != other.classes:
            raise ValueError(
                f"the field {name!r} has the classes {one.classes} in one reader and {other.classes} in "
                "another, so the same number would mean different things. Open both with one classes=."
            )
        # Pixels have their range by their type, so promoting them would change what ToFloat makes of them.
        pixels = (
            len(one.shape) >= 2 and one.dtype != other.dtype and {one.dtype.name, other.dtype.name} & _PIXELS
        )
        # Beside cftime's objects, NumPy's dates would become counts of nanoseconds.
        if pixels or any(
            (one.dtype.kind in kinds) != (other.dtype.kind in kinds) for kinds in ("biufc", "M")
        ):
            raise ValueError(
                f"the field {name!r} is {type_name(one.dtype)} in one reader and {type_name(other.dtype)} "
                "in another, and no one type would keep the meaning of both; convert one of them"
            )
        common[name] = replace(one, dtype=np.result_type(one.dtype, other.dtype))
    return common


class Merge(View):
    def __init__(self, parts: Sequence[Any]) -> None:
        if len(lengths := {len(part) for part in parts}) > 1:
            raise ValueError(
                f"merge joins fields of the same samples, but the readers have {sorted(lengths)} samples. "
                "To join their samples, use concat."
            )
        self.parts = parts
        described = [fields for part in parts if (fields := fields_of(part)) is not None]
        fields = _side_by_side(described)
        if len(described) == len(parts):
            self.fields = fields
            self.packed = {name: points for part in parts for name, points in part.packed.items()}
        self.chunks = chunks_of(parts[0])

    def __len__(self) -> int:
        return len(self.parts[0])

    def series(self) -> Series:
        found = [series_of(part) for part in self.parts]
        timed = next((each for each in found if each.times is not None), found[0])
        return timed._replace(breaks=reduce(np.union1d, [each.breaks for each in found]))

    def route(self, indices: Indices) -> list[tuple[Any, Indices]]:
        return [(part, indices) for part in self.parts]

    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        answers = [answer.stacked() for answer in answers]
        columns = _side_by_side([answer.columns for answer in answers])
        views = [answer.form.views for answer in answers if isinstance(answer.form, Mould)]
        if not views:
            return Rows(columns, Form.MAPPING)
        merged = frozenset(name for own, form in answers for name in own if isinstance(form.of(name), Form))
        return Rows(columns, Mould(Form.MAPPING, _side_by_side(views), merged=merged))


def _side_by_side(groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for group in groups:
        if shared := merged.keys() & group.keys():
            raise ValueError(
                f"two of the merged readers have a field {min(shared)!r}. "
                "Give one another name with open_data(..., fields=...)."
            )
        merged |= group
    return merged


def _readers(function: str, readers: Sequence[Any]) -> list[Any]:
    if not readers:
        raise ValueError(f"{function} needs at least one reader")
    return [as_reader(reader) for reader in readers]


def concat(*readers: Any) -> Reader:
    """The samples of each reader in turn. Their fields must agree in name and shape."""
    joined = Concat(_readers("concat", readers))
    first = joined.axes()
    for part in joined.parts[1:]:
        check_alike(first, axes_of(part))
    return joined


def merge(*readers: Any) -> Reader:
    """The fields of all the readers, side by side. Their lengths must agree and their field names differ."""
    joined = Merge(_readers("merge", readers))
    check_beside(list(map(axes_of, joined.parts)))
    check_same_times(list(map(series_of, joined.parts)))
    return joined
