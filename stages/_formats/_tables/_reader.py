"""The reader over a table's columns."""

import logging
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Self

import numpy as np

from ..._data._columns import Column, Indices
from ..._data._named import Fields, NamedReader, wanted_names
from ..._data._reader import listed
from ..._data._variable import Variable

_log = logging.getLogger("headrace.stages")

FIRST_ROWS = 32


class TableColumn(Variable):
    @abstractmethod
    def first_missing(self) -> int | None:
        """The index of the first row that lacks a value."""

    def some_values(self) -> Column:
        """The first few, unless they are numbers."""
        count = min(FIRST_ROWS, self.shape[0] or 0)
        return self.take(np.arange(count)) if self.dtype.kind in "OU" else []


class TableReader(NamedReader):
    """`lines` gives each row's line, in a text file."""

    def __init__(
        self,
        source: str,
        columns: Mapping[str, Callable[[], TableColumn]],
        fields: Fields,
        lines: Indices | None = None,
    ) -> None:
        opened = {name: cache(column) for name, column in columns.items()}
        super().__init__(source, opened, fields)
        self.columns, self.lines = {name: opened[name]() for name in wanted_names(fields)}, lines
        self.given = fields
        self._names = {field: wanted_names({field: names}) for field, names in fields.items()}
        if labels_column(fields) is not None and self.fields["labels"].shape == ():
            self._check_labels()

    def locate(self, index: int) -> str:
        return f"{row_name(index, self.lines)} of {self.source}"

    def first_missing(self, field: str | None = None) -> str | None:
        """Where the first NaN is, in one field or in any. This may read all of their columns."""
        found = [
            (index, name)
            for each in (self.fields if field is None else [field])
            for name in self._names[each]
            if self.columns[name].dtype.kind == "f"
            and (index := self.columns[name].first_missing()) is not None
        ]
        return self.cell(*min(found, key=lambda place: place[0])) if found else None

    def cell(self, index: int, name: str) -> str:
        return f"{row_name(index, self.lines)}, column {name!r} of {self.source}"

    def class_numbers(self) -> Indices:
        return np.asarray(self._variables["labels"].take(np.arange(len(self))))

    def _check_labels(self) -> None:
        (name,) = self._names["labels"]
        if (index := self.columns[name].first_missing()) is not None:
            remedy = (
                " If its text is a class's name, list the real marks for missing values, as in missing=[]."
            )
            raise ValueError(
                f"the label in {self.cell(index, name)} is missing, so the sample has no class. "
                f"Fill it in or remove the row.{'' if self.lines is None else remedy}"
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

    def checked(self, classes: Sequence[str] | None) -> Self:
        """`open_data` numbers the labels by `classes`, but cannot say in which row an unknown one is."""
        if classes is None:
            return self
        found = self.fields["labels"].classes if "labels" in self.fields else None
        if found is None:
            raise ValueError(
                f"classes was given, but no text column of {self.source} is the field 'labels', so there "
                "is nothing to number. Name one, as in fields={'labels': 'species'}, or leave classes out."
            )
        given = set(classes)
        if unknown := [number for number, name in enumerate(found) if name not in given]:
            labels = self.class_numbers()
            index, (name,) = int(np.isin(labels, unknown).argmax()), self._names["labels"]
            raise ValueError(
                f"the label {found[labels[index]]!r} in {self.cell(index, name)} "
                f"is not among the classes ({listed(classes)}), so it has no number. "
                "Correct it, or add it to classes."
            )
        return self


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
