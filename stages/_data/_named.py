"""The reader over named variables, which every array format shares."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from ._columns import Column, Columns, Indices, native
from ._packing import Packed, Stacked
from ._parcel import Form
from ._reader import Cutting, Field, Reader, listed
from ._recent import remembered
from ._variable import ArrayVariable, Variable, Variables

#: For each field, the name of its variable, or the names of several to pack side by side.
Fields: TypeAlias = Mapping[str, str | Sequence[str]]

_TEXT = "SUT"
#: Keeps `chunks` small for billions of rows: past this, each run is several whole chunks.
_MOST_CHUNKS = 2**20


class Channels(tuple[str, ...]):
    """In `Fields`, the names of variables to stack along a new first axis, where a list flattens them."""


class NamedReader(Reader):
    """Equally long variables as fields. `source` says where they are, for messages."""

    def __init__(
        self, source: str, variables: Variables, fields: Fields | None, form: Form = Form.MAPPING
    ) -> None:
        if not variables:
            raise ValueError(f"{source} holds no arrays, so there is nothing to read")
        fields = {name: name for name in variables} if fields is None else fields
        used = _open_used(source, variables, fields)
        self.source, self.form = source, form
        self._length = _common_length(source, used)
        largest = _largest(used.values())
        used = {name: remembered(x, largest.chunk_rows if largest else None) for name, x in used.items()}
        self._variables: dict[str, Variable] = {}
        self.fields, self.packed = {}, {}
        for field, names in fields.items():
            if isinstance(names, Channels):
                variable: Variable = Stacked(source, [(name, used[name]) for name in names])
            elif not isinstance(names, str):
                variable = Packed(source, [(name, used[name]) for name in names])
                self.packed[field] = (0, *accumulate(used[name].row_size for name in names))
            elif field == "labels" and used[names].dtype.kind in _TEXT:
                variable = _class_numbers(used[names], self._length)
            else:
                variable = used[names]
                if variable.slice_points is not None:
                    self.packed[field] = variable.slice_points
            self._variables[field] = variable
            dtype = np.dtype(str) if variable.dtype.kind in _TEXT else variable.dtype.newbyteorder("=")
            self.fields[field] = Field(variable.shape[1:], dtype, variable.classes)
        self.on_storage = any(variable.on_storage for variable in used.values())
        self.encodes = any(variable.encodes for variable in used.values())
        self.whole_chunks = any(variable.whole_chunks for variable in used.values())
        self.chunks = _chunk_starts(largest, self._length) if largest and self._length else None

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<reader of {self.source}: {self._length:,} samples with {listed(self.fields)}>"

    def read_stored(self, indices: Indices) -> Columns:
        return {field: _plain(variable.take(indices)) for field, variable in self._variables.items()}

    def only(self, names: Sequence[str]) -> Reader:
        reader = NamedReader(
            self.source, {name: partial(self._variables.__getitem__, name) for name in names}, None
        )
        reader.packed = {name: self.packed[name] for name in names if name in self.packed}
        return reader

    def cutting(self, name: str) -> Cutting:
        variable = self._variables[name]
        return Cutting(variable.take_box, variable.chunk_shape(), variable.is_static)

    def locate(self, index: int) -> str:
        return f"row {index} of {self.source}, counted from 0"


def wanted_names(fields: Fields) -> list[str]:
    """The variables that `fields` names, each once."""
    example = "such as {'samples': ['a', 'b'], 'labels': 'c'}"
    if not isinstance(fields, Mapping) or not fields:
        raise TypeError(f"fields must map each field to an array's name, {example}, not {fields!r}")
    wanted: list[str] = []
    for field, given in fields.items():
        names: Sequence[Any] = given if isinstance(given, (list, tuple)) else [given]
        if not names or not all(isinstance(name, str) for name in (field, *names)):
            raise TypeError(
                f"fields has {field!r}: {given!r}, but each field needs a name or a list of names, {example}"
            )
        wanted += names
    return list(dict.fromkeys(wanted))


def check_present(source: str, names: Iterable[str], arrays: Mapping[str, object]) -> None:
    if unknown := [name for name in names if name not in arrays]:
        raise ValueError(
            f"{source} has no array named {listed(unknown)}. It holds {listed(arrays)}; "
            "give fields as {field: array name}."
        )


def _open_used(source: str, variables: Variables, fields: Fields) -> dict[str, Variable]:
    check_present(source, wanted := wanted_names(fields), variables)
    return {name: variables[name]() for name in wanted}


def _common_length(source: str, variables: Mapping[str, Variable]) -> int:
    by_length: dict[int, list[str]] = {}
    for name, variable in variables.items():
        if not variable.shape:
            raise ValueError(
                f"{name!r} in {source} is a single value (a 0-d array), so it has no row per sample. "
                "Choose arrays whose first axis counts samples, with open_data(..., fields=...)."
            )
        by_length.setdefault(variable.shape[0] or 0, []).append(name)
    if len(by_length) > 1:
        lengths = "; ".join(f"{length:,} rows in {listed(names)}" for length, names in by_length.items())
        raise ValueError(
            f"the arrays in {source} differ in length ({lengths}), so their rows are not the same samples. "
            "Choose equally long ones, with open_data(..., fields=...)."
        )
    return next(iter(by_length))


def _plain(column: Column) -> Column:
    """Numbers in native byte order, and text as lists of str."""
    if not isinstance(column, np.ndarray):
        return column
    if column.dtype.kind in _TEXT:
        text: list[str] = (
            np.strings.decode(column, "utf-8") if column.dtype.kind == "S" else column
        ).tolist()
        return text
    return native(column)


def _class_numbers(variable: Variable, length: int) -> Variable:
    coded = variable.coded()
    text = coded[0] if coded else _plain(variable.take(np.arange(length)))
    names, numbers = np.unique(np.array(text, np.dtypes.StringDType()), return_inverse=True)
    numbers = numbers[coded[1]] if coded else numbers
    shape = (length, *(size or 0 for size in variable.shape[1:]))
    return ArrayVariable(numbers.astype(np.int64, copy=False).reshape(shape), tuple(names.tolist()))


def _largest(variables: Iterable[Variable]) -> Variable | None:
    """Of those with chunks, the one with the largest rows, which are the dearest to read twice."""
    chunked = [variable for variable in variables if variable.chunk_rows]
    return max(chunked, key=lambda variable: variable.row_size * variable.dtype.itemsize, default=None)


def _chunk_starts(largest: Variable, length: int) -> Indices:
    if largest.chunk_starts is not None:
        return largest.chunk_starts
    rows = largest.chunk_rows or 1
    return np.arange(0, length, rows * -(-length // (rows * _MOST_CHUNKS)), dtype=np.int64)
