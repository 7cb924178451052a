"""The readers of several files as one."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._columns import Columns, Indices
from .._joins import Concat, concat
from .._reader import Reader
from ._binary import quoted


def join_files(paths: Sequence[Path], readers: Sequence[Reader]) -> Reader:
    """The files' samples in turn, with one class numbering, even where a file lacks a class."""
    if len(readers) == 1:
        return readers[0]
    found: dict[str, set[str]] = {}
    for reader in readers:
        for name, field in reader.fields.items():
            if field.classes is not None:
                found.setdefault(name, set()).update(field.classes)
    if found:
        classes = {name: tuple(sorted(names)) for name, names in found.items()}
        readers = [_Renumbered(reader, classes) for reader in readers]
    # Pair by pair first, so that the message can name the odd file among thousands.
    for path, reader in zip(paths[1:], readers[1:], strict=True):
        try:
            concat(readers[0], reader)
        except ValueError as error:
            raise ValueError(f"{quoted(paths[0])} and {quoted(path)} do not match: {error}") from None
    return _Files(f"{quoted(paths[0])} and {len(paths) - 1:,} more files", readers)


class _Files(Reader):
    """Unlike `concat`, this is one reader to a loader: one set of threads and one cache for all files."""

    def __init__(self, source: str, readers: Sequence[Reader]) -> None:
        self._source, self._joined = source, Concat(readers)
        self.fields, self.chunks, self._packed = (
            self._joined.fields,
            self._joined.chunks,
            self._joined._packed,
        )
        self._on_storage = any(reader._on_storage for reader in readers)
        self._encodes = any(reader._encodes for reader in readers)
        self._sample_bytes = readers[0]._sample_bytes
        self._whole_chunks = any(reader._whole_chunks for reader in readers)

    def __len__(self) -> int:
        return len(self._joined)

    def _read(self, indices: Indices) -> Columns:
        return self._joined._read(indices)

    def _locate(self, index: int) -> str | None:
        ((reader, (row,)),) = self._joined._route(np.array([index]))
        place: str | None = reader._locate(int(row))
        return place


class _Renumbered(Reader):
    """A reader whose class numbers count in longer lists of classes."""

    def __init__(self, reader: Reader, classes: dict[str, tuple[str, ...]]) -> None:
        self._reader = reader
        self.chunks, self._packed, self._on_storage = reader.chunks, reader._packed, reader._on_storage
        self._whole_chunks, self._encodes = reader._whole_chunks, reader._encodes
        self._sample_bytes = reader._sample_bytes
        self.fields = fields = dict(reader.fields)
        self._numbers: dict[str, Indices] = {}
        for name, field in reader.fields.items():
            if field.classes is not None:
                numbers = {label: number for number, label in enumerate(classes[name])}
                self._numbers[name] = np.array([numbers[label] for label in field.classes], np.int64)
                fields[name] = replace(field, classes=classes[name])

    def __len__(self) -> int:
        return len(self._reader)

    def _read(self, indices: Indices) -> Columns:
        columns = self._reader._read(indices)
        return columns | {name: numbers[columns[name]] for name, numbers in self._numbers.items()}

    def _locate(self, index: int) -> str | None:
        return self._reader._locate(index)
