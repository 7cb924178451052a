"""The readers of several files as one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from .._data._columns import Array, Columns, Indices, native
from .._data._grids import Axes
from .._data._parcel import Form
from .._data._reader import Cutting, Reader, listed, name_of, quoted
from .._data._rows import Rows
from .._data._series import Series
from .._data._variable import Box
from .._views._joins import Concat
from .._views._view import earlier_readings, first_missing


def join_files(paths: Sequence[Path | str], readers: Sequence[Reader]) -> Reader:
    """The files' samples in turn, with one class numbering, even where a file lacks a class."""
    if len(readers) == 1:
        return readers[0]
    # A reader's own name for a URL leaves out any password.
    names = [
        quoted(path) if isinstance(path, Path) else name_of(reader)
        for path, reader in zip(paths, readers, strict=True)
    ]
    found: dict[str, set[tuple[str, ...]]] = {}
    for reader in readers:
        for name, field in reader.fields.items():
            if field.classes is not None:
                found.setdefault(name, set()).add(field.classes)
    # Files that agree keep their order of classes, which the user may have given.
    if classes := {name: tuple(sorted(set().union(*each))) for name, each in found.items() if len(each) > 1}:
        readers = [_Renumbered(reader, classes) for reader in readers]
    # Pair by pair first, so that the message can name the odd file among thousands.
    for name, reader in zip(names[1:], readers[1:], strict=True):
        try:
            Concat([readers[0], reader])
        except ValueError as error:
            raise ValueError(f"{names[0]} and {name} do not match: {error}") from None
    return _Files(f"{names[0]} and {len(paths) - 1:,} more files", readers)


def with_classes(reader: Reader, classes: tuple[str, ...] | None) -> Reader:
    """The reader with its `labels`, or its only field of named classes, numbered by `classes`."""
    if classes is None:
        labels = reader.fields.get("labels")
        if labels is not None and labels.shape == () and "" in (labels.classes or ()):
            raise ValueError(
                f"some labels of {name_of(reader)} are empty, as missing text is, and would count as a "
                "class. Fill them in or remove their samples. If '' names a class, list it in classes=."
            )
        return reader
    named = {name: field.classes for name, field in reader.fields.items() if field.classes is not None}
    if "labels" not in named and len(named) != 1:
        raise ValueError(
            f"classes= was given, but {name_of(reader)} has no field 'labels' of named classes. Leave it "
            "out, or choose an array of names with fields={'labels': ...}."
        )
    name = "labels" if "labels" in named else next(iter(named))
    if unknown := sorted(set(named[name]) - set(classes)):
        raise ValueError(
            f"{name_of(reader)} has the classes {listed(unknown)}, which are not among those given "
            f"({listed(classes)}), so they have no number. Add them to classes=, or remove their samples."
        )
    return reader if named[name] == classes else _Renumbered(reader, {name: classes})


class Wrapper(Reader):
    """Stands for `reader`, as one leaf to a loader. A subclass changes what it must."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self.source, self.form = reader, name_of(reader), reader.form
        self.fields, self.chunks, self.packed = reader.fields, reader.chunks, reader.packed
        self.on_storage, self.whole_chunks = reader.on_storage, reader.whole_chunks
        self.encodes, self.sample_bytes = reader.encodes, reader.sample_bytes
        self.keeps_copy = reader.keeps_copy
        self.earlier_reading = earlier_readings(reader)

    def __len__(self) -> int:
        return len(self._reader)

    def read_stored(self, indices: Indices) -> Columns:
        return self._reader.read_stored(indices)

    def locate(self, index: int) -> str | None:
        return self._reader.locate(index)

    def series(self) -> Series:
        return self._reader.series()

    def axes(self) -> Axes:
        return self._reader.axes()

    def first_missing(self, field: str | None = None) -> str | None:
        return first_missing(self._reader, field)


class _Renumbered(Wrapper):
    """A reader whose class numbers count in longer lists of classes."""

    def __init__(self, reader: Reader, classes: dict[str, tuple[str, ...]]) -> None:
        super().__init__(reader)
        self.fields = fields = dict(reader.fields)
        self._numbers: dict[str, Indices] = {}
        for name, field in reader.fields.items():
            if field.classes is not None and name in classes:
                numbers = {label: number for number, label in enumerate(classes[name])}
                self._numbers[name] = np.array([numbers[label] for label in field.classes], np.int64)
                fields[name] = replace(field, classes=classes[name])

    def read_stored(self, indices: Indices) -> Columns:
        columns = self._reader.read_stored(indices)
        return columns | {name: numbers[columns[name]] for name, numbers in self._numbers.items()}

    def only(self, names: Sequence[str]) -> Reader | None:
        classes = {name: self.fields[name].classes or () for name in self._numbers}
        return None if (reader := self._reader.only(names)) is None else _Renumbered(reader, classes)

    def cutting(self, name: str) -> Cutting:
        stored = self._reader.cutting(name)
        return stored._replace(take_box=partial(self._box, name, stored)) if name in self._numbers else stored

    def _box(self, name: str, stored: Cutting, indices: Indices, box: Box) -> Array:
        return self._numbers[name][stored.take_box(indices, box)]


class _Files(Wrapper):
    """Unlike `concat`, this is one reader to a loader: one set of threads and one cache for all files."""

    _reader: Concat

    def __init__(self, source: str, readers: Sequence[Reader]) -> None:
        super().__init__(Concat(readers))
        self.source, self.sample_bytes = source, _mean_bytes(readers)
        self.on_storage = any(reader.on_storage for reader in readers)
        self.encodes = any(reader.encodes for reader in readers)
        self.whole_chunks = any(reader.whole_chunks for reader in readers)
        self.keeps_copy = all(reader.keeps_copy for reader in readers)

    def locate(self, index: int) -> str | None:
        ((reader, (row,)),) = self._reader.route(np.array([index]))
        place: str | None = reader.locate(int(row))
        return place

    def only(self, names: Sequence[str]) -> Reader | None:
        readers = [reader.only(names) for reader in self._reader.parts]
        return None if any(x is None for x in readers) else _Files(self.source, cast(list[Reader], readers))

    def cutting(self, name: str) -> Cutting:
        shapes = [reader.cutting(name).chunk_shape for reader in self._reader.parts]
        return Cutting(partial(self._box, name), tuple(map(max, zip(*shapes, strict=True))))

    def _box(self, name: str, indices: Indices, box: Box) -> Array:
        answers = [
            Rows({name: native(reader.cutting(name).take_box(rows, box))}, Form.MAPPING)
            for reader, rows in self._reader.route(indices)
        ]
        return np.asarray(self._reader.join(indices, answers).columns[name])


def _mean_bytes(readers: Sequence[Reader]) -> int | None:
    """Weighted, since the store decides by it whether all the files fit."""
    known = [(reader.sample_bytes, len(reader)) for reader in readers if reader.sample_bytes and len(reader)]
    return sum(size * count for size, count in known) // sum(count for _, count in known) if known else None
