"""The base class of the built-in transforms."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._data._columns import Array, Column, stack
from .._data._parcel import Parcel
from .._data._random import Draws
from ._planes import pictures_to_arrays


class Transform(ABC):
    """An operation on all the rows of some fields at once.

    A subclass writes `_compute`. A row's result must depend only on that row and its own random numbers,
    and the object must not change while it works: several threads call it at once.
    """

    #: How many random numbers each sample needs.
    _draws = 0

    def __init__(self, fields: str | Sequence[str]) -> None:
        self.fields = (fields,) if isinstance(fields, str) else tuple(fields)
        if not self.fields or len(set(self.fields)) < len(self.fields):
            raise ValueError(f"fields={fields!r} must name at least one field, and each only once.")

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"

    @abstractmethod
    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        """The new values of `rows`, which may be changed in place. `uniform` has shape (`_draws`, rows)."""

    def _check_together(self, arrays: dict[str, Array]) -> None:  # noqa: B027
        """Raise if the same rows of several fields cannot be treated alike."""

    def _run(self, parcel: Parcel, draws: Draws) -> None:
        """Replace this transform's fields in `parcel`."""
        columns = {name: numeric_column(parcel, name) for name in self.fields}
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
        self._check_together(arrays)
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
