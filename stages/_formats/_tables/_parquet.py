"""A Parquet file, or a folder of part files."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ..._data._columns import Column, Indices
from ..._data._named import Fields
from ..._data._reader import listed, quoted
from .._files import check_one_split, natural
from ._open import parquet_parts
from ._parquet_column import ColumnPath, is_file_struct, open_column
from ._reader import TableColumn, TableReader, first_true, labels_column
from ._row_groups import Part, RowGroups

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(path: Path, fields: Fields | None, text: Sequence[str]) -> TableReader:
    paths = _part_paths(path) if path.is_dir() else [path]
    parts = [Part(each) for each in paths]
    kinds = _common_columns(parts)
    groups, labels = RowGroups(parts), labels_column(fields) or "labels"
    if unknown := [name for name in text if name not in kinds]:
        raise ValueError(
            f"{quoted(path)} has no column {listed(unknown)} to read as text. It has {listed(kinds)}."
        )
    columns: dict[str, Callable[[], TableColumn]] = {
        name: partial(open_column, groups, place, kind, is_label=name == labels, as_stored=name in text)
        for name, (place, kind) in kinds.items()
    }
    if path.is_dir():
        columns = columns | {
            name: column for name, column in _keys(path, paths, parts).items() if name not in columns
        }
    if fields is None:
        fields = {name: name for name in columns if not _PANDAS_INDEX.fullmatch(name)}
    reader = TableReader(quoted(path), columns, fields)
    if lists := [name for name, column in reader.columns.items() if column.encodes and len(column.shape) > 4]:
        reader.earlier_reading = (f"text={[*text, *lists]} keeps lists of images as version 0.1 did",)
    if len(reader):
        reader.chunks = groups.starts[:-1]
        if any(None in field.shape or field.dtype.kind in "OU" for field in reader.fields.values()):
            sizes = [
                _bytes(groups, kinds[name][0], column)
                for name, column in reader.columns.items()
                if name in kinds
            ]
            reader.sample_bytes = -(-sum(sizes) // len(reader))
    return reader


def _bytes(groups: RowGroups, path: ColumnPath, column: TableColumn) -> int:
    """About how much a column takes in memory. Its stored size is too low where it is dictionary-encoded."""
    return sum(
        max(stored.total_uncompressed_size, stored.num_values * column.dtype.itemsize)
        for group in range(len(groups))
        for stored in groups.stored(group, path)
    )


def _part_paths(folder: Path) -> list[Path]:
    paths = sorted(parquet_parts(folder), key=lambda path: natural(str(path)))
    check_one_split(folder, paths)
    return paths


def _leaves(members: Any, above: ColumnPath = ()) -> Iterator[tuple[ColumnPath, Any]]:
    for member in members:
        if pa.types.is_struct(member.type) and not is_file_struct(member.type):
            yield from _leaves(member.type, (*above, member.name))
        else:
            yield (*above, member.name), member.type


def _columns(part: Part) -> dict[str, tuple[ColumnPath, Any]]:
    columns = {}
    for path, kind in _leaves(part.schema):
        if (name := ".".join(path)) in columns:
            raise ValueError(f"{part.source} has two columns named {name!r}. Write it with distinct names.")
        columns[name] = path, kind
    return columns


def _common_columns(parts: Sequence[Part]) -> dict[str, tuple[ColumnPath, Any]]:
    first = _columns(parts[0])
    for part in parts[1:]:
        other = _columns(part)
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                one, two = (repr(str(each[name][1])) if name in each else "absent" for each in (first, other))
                raise ValueError(
                    f"the column {name!r} is {one} in {parts[0].source} and {two} in {part.source}, so they "
                    "are not parts of one table. Name one file, or several with a glob."
                )
    return first


class _Key(TableColumn):
    """A column that a partitioned table keeps in its folders' names, as in `year=2024`."""

    def __init__(self, values: list[str], parts: Sequence[Part]) -> None:
        self._starts = np.cumsum([0, *(part.metadata.num_rows for part in parts)])
        self._absent = np.array([not value for value in values]) & (np.diff(self._starts) > 0)
        if all(re.fullmatch("0|-?[1-9][0-9]{0,14}|", value) for value in values):
            self._values = np.array([int(value) if value else np.nan for value in values])
        else:
            self._values = np.array(values)
        self.shape, self.dtype = (int(self._starts[-1]),), self._values.dtype

    def take(self, indices: Indices) -> Column:
        return self._values[self._starts.searchsorted(indices, side="right") - 1]

    def first_missing(self) -> int | None:
        part = first_true(self._absent)
        return None if part is None else int(self._starts[part])


def _keys(folder: Path, paths: list[Path], parts: Sequence[Part]) -> dict[str, Callable[[], TableColumn]]:
    keys = [dict(name.split("=", 1) for name in path.relative_to(folder).parts[:-1]) for path in paths]
    return {
        unquote(name): partial(
            _Key, [unquote(key.get(name, "")).replace(_NULL_KEY, "") for key in keys], parts
        )
        for name in dict.fromkeys(name for key in keys for name in key)
    }
