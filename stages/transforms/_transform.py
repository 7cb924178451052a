"""The base classes of the built-in transforms, and the arithmetic that they share."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._data._columns import Array, Column, stack
from .._data._images import pictures_to_arrays
from .._data._parcel import Parcel
from .._data._random import Draws
from ._arguments import Fields, field_names

#: Values worked on at a time: few enough that each pass finds the last one's results in the core's cache.
_BLOCK = 2**17


class Transform(ABC):
    """An operation on some fields of a parcel. Several threads call it at once, so it must not change."""

    def __init__(self, *, fields: Fields = "samples") -> None:
        self.fields = field_names(fields)
        if not self.fields or len(set(self.fields)) < len(self.fields):
            raise ValueError(f"fields={fields!r} must name at least one field, and each only once.")

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _arguments(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @abstractmethod
    def _run(self, parcel: Parcel, draws: Draws) -> None:
        """Replace columns of `parcel`. No value may depend on how many batches it holds."""


class RowWise(Transform):
    """A subclass writes `_compute`. A row's result depends only on that row and its own random numbers."""

    #: How many random numbers each sample needs.
    _draws = 0

    @abstractmethod
    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        """The new values of `rows`, which may be changed in place. `uniform` has shape (`_draws`, rows)."""

    def _run(self, parcel: Parcel, draws: Draws, fields: Sequence[str] | None = None) -> None:
        columns = {name: numeric_column(parcel, name) for name in fields or self.fields}
        arrays = {name: column for name, column in columns.items() if isinstance(column, np.ndarray)}
        ragged = len(arrays) < len(columns)
        if self._draws or ragged:
            for name, column in columns.items():
                check_row_count(parcel, name, column)
        uniform = draws.uniform(self._draws) if self._draws else np.empty((0, len(parcel.indices)))
        if ragged:
            parcel.columns.update(self._row_by_row(columns, uniform, parcel))
        else:
            parcel.columns.update(self._at_once(arrays, uniform))

    def _at_once(self, arrays: dict[str, Array], uniform: Array) -> dict[str, Array]:
        # `carray` is false for an array that is strided or read-only.
        return {
            name: self._compute(name, rows if rows.flags.carray else rows.copy(), uniform)
            for name, rows in arrays.items()
        }

    def _row_by_row(self, columns: dict[str, Column], uniform: Array, parcel: Parcel) -> dict[str, Column]:
        results = []
        for row, index in enumerate(parcel.indices.tolist()):
            sample = {name: np.array(column[row])[None] for name, column in columns.items()}
            try:
                results.append(self._at_once(sample, uniform[:, row : row + 1]))
            except Exception as error:
                error.add_note(f"in sample {index}")
                raise
        return {name: stack([result[name][0] for result in results]) for name in columns}


def check_row_count(parcel: Parcel, name: str, column: Column) -> None:
    """Raise unless each of the parcel's samples has one row in `column`."""
    if len(column) != len(parcel.indices):
        raise ValueError(
            f"field {name!r} has {len(column)} rows for {len(parcel.indices)} samples, so its rows cannot be "
            "matched to samples. Put this transform before the function that changes the number of rows."
        )


def numeric_column(parcel: Parcel, name: str) -> Column:
    if name not in parcel.columns:
        raise ValueError(
            f"there is no field {name!r} to transform: the batch has {list(parcel.columns)}. "
            "Choose among them with fields=."
        )
    column = pictures_to_arrays(parcel.columns[name])
    for value in column if isinstance(column, list) else [column]:
        if not (isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufc"):
            raise TypeError(
                f"field {name!r} holds {_describe(value)}, and built-in transforms need rows of numbers that "
                "NumPy can hold. Convert it first with PerSample, or choose another field with fields=."
            )
    return column


def _describe(value: Any) -> str:
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype} values of shape {tuple(value.shape)}"
    return f"the {type(value).__name__} {reprlib.repr(value)}"


def blocks(rows: Array) -> Iterator[slice]:
    """Runs of whole rows that are small enough for several passes."""
    count = max(1, _BLOCK * len(rows) // max(rows.size, 1))
    return (slice(start, start + count) for start in range(0, len(rows), count))


def put_rounded(target: Array, values: Array) -> None:
    """Write floats, which may be changed, into `target`: to the nearest whole number if it holds those."""
    target[...] = np.rint(values, out=values) if target.dtype.kind in "biu" else values


def white_of(dtype: np.dtype[Any]) -> int | None:
    """The value of full brightness, for the integer types that hold pixels."""
    return 256**dtype.itemsize - 1 if dtype.kind == "u" and dtype.itemsize <= 2 else None
