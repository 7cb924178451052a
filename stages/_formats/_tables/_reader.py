"""The reader over a table's columns."""

import logging
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from ..._data._columns import Column, Indices
from ..._data._named import Fields, NamedReader
from ..._data._reader import Field, listed
from ..._data._variable import ArrayVariable, Variable

_log = logging.getLogger("headrace.stages")


class TableColumn(Variable):
    @abstractmethod
    def first_missing(self) -> int | None:
        """The index of the first row that lacks a value."""


class TableReader(NamedReader):
    """`lines` gives each row's line in a text file. `label_remedy` says what to do about a missing label."""

    def __init__(
        self,
        source: str,
        columns: Mapping[str, Callable[[], TableColumn]],
        fields: Fields,
        classes: Sequence[str] | None,
        *,
        lines: Indices | None = None,
        label_remedy: str = "",
    ) -> None:
        opened = {name: cache(column) for name, column in columns.items()}
        super().__init__(source, opened, fields)
        self._lines = lines
        self._columns = {
            field: {name: opened[name]() for name in ([names] if isinstance(names, str) else names)}
            for field, names in fields.items()
        }
        if labels_column(fields) is not None and self.fields["labels"].shape == ():
            self._check_labels(label_remedy)
        if classes is not None:
            self._number_by(tuple(classes))

    @property
    def _used(self) -> dict[str, TableColumn]:
        """The columns of all fields, by name."""
        return {name: column for each in self._columns.values() for name, column in each.items()}

    def locate(self, index: int) -> str:
        return f"{row_name(index, self._lines)} of {self.source}"

    def first_missing(self, field: str | None = None) -> str | None:
        """Where the first NaN is, in one field or in any. This may read all of their columns."""
        found = [
            (index, name)
            for each in (self.fields if field is None else [field])
            for name, column in self._columns[each].items()
            if column.dtype.kind == "f" and (index := column.first_missing()) is not None
        ]
        return self._cell(*min(found, key=lambda place: place[0])) if found else None

    def _cell(self, index: int, name: str) -> str:
        return f"{row_name(index, self._lines)}, column {name!r} of {self.source}"

    def _check_labels(self, remedy: str) -> None:
        ((name, column),) = self._columns["labels"].items()
        if (index := column.first_missing()) is not None:
            raise ValueError(
                f"the label in {self._cell(index, name)} is missing, so the sample has no class. "
                f"Fill it in or remove the row.{remedy}"
            )
        # Only a warning, since such names can be meant: "Polish" and "polish".
        spellings: dict[str, str] = {}
        for label in self.fields["labels"].classes or ():
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(". ")
            if len(plain) > 1 and (other := spellings.setdefault(plain, label)) != label:
                _log.warning(
                    "column %r of %s has both %r and %r, which count as two classes. If they are one, "
                    "spell them alike.",
                    *(name, self.source, other, label),
                )
                break

    def _number_by(self, classes: tuple[str, ...]) -> None:
        found = self.fields["labels"].classes if "labels" in self.fields else None
        if found is None:
            raise ValueError(
                f"classes was given, but no text column of {self.source} is the field 'labels', so there "
                "is nothing to number. Name one, as in fields={'labels': 'species'}, or leave classes out."
            )
        number = {name: place for place, name in enumerate(classes)}
        if len(number) < len(classes):
            raise ValueError(f"classes repeats a name ({listed(classes)}), which would get two numbers")
        old = np.asarray(self._variables["labels"].take(np.arange(len(self))))
        new = np.array([number.get(name, -1) for name in found], np.int64)[old]
        if (index := first_true(new < 0)) is not None:
            (name,) = self._columns["labels"]
            raise ValueError(
                f"the label {found[old[index]]!r} in {self._cell(index, name)} "
                f"is not among the classes ({listed(classes)}), so it has no number. "
                "Correct it, or add it to classes."
            )
        self._variables["labels"] = ArrayVariable(new)
        self.fields = {**self.fields, "labels": Field((), new.dtype, classes)}


def labels_column(fields: Fields | None) -> str | None:
    """The name of the one column that gives the labels."""
    name = fields.get("labels") if isinstance(fields, Mapping) else None
    return name if isinstance(name, str) else None


def row_name(index: int, lines: Indices | None) -> str:
    """Messages count a table's rows from 1, as its lines are counted."""
    return f"row {index + 1}" + (" (counted from 1)" if lines is None else f" (line {lines[index]})")


def first_true(mask: Column) -> int | None:
    places = np.flatnonzero(mask)
    return int(places[0]) if len(places) else None
