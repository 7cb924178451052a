"""A column of token lists, each of which is a document."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....pipeline._internal import allocate
from ..._data._columns import Array, Indices
from ..._data._machine import raise_machine_fault
from ..._data._reader import listed
from .._mapped import copied
from .._tables._row_groups import Part, RowGroups
from .._versions import FileVersion
from ._flat import FIRST_ROWS, check_unpadded, padded
from ._runs import Run, cut, placed, spans

_USUAL, _MASK = "input_ids", "attention_mask"
_ZEROS = f"its {_MASK!r} has zeros"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _Group(Run):
    """A Parquet row group. Its footer counts the tokens."""

    has_documents = compressed = True

    def __init__(self, groups: RowGroups, number: int, name: str, kind: Any) -> None:
        self._groups, self._number, self._name = groups, number, name
        self.source, self.dtype = f"row group {number} of {groups.source(number)}", _dtype(kind)
        (stored,) = groups.stored(number, (name,))
        # An empty list takes the place of one value, and counts as a null.
        if stored.statistics is not None and stored.statistics.has_null_count:
            self.size = stored.num_values - stored.statistics.null_count
        else:
            self.size = len(_values(self.source, groups.read(number, (name,))))

    def _lists(self, ends: Indices) -> Any:
        # A row that begins in the group before needs only a few documents of this one.
        if (end := int(ends.max())) < self.size // 16:
            first = self._groups.read(self._number, (self._name,), FIRST_ROWS)
            if len(first.flatten()) >= end:
                return first
        lists = self._groups.read(self._number, (self._name,))
        if (size := len(_values(self.source, lists))) != self.size:
            raise ValueError(
                f"{self.source} holds {size:,} tokens, but its footer counts {self.size:,}. "
                "Write the file again, without nulls or empty lists."
            )
        return lists

    def read(self, starts: Indices, sizes: Indices) -> Array:
        values = _values(self.source, self._lists(starts + sizes))
        return np.concatenate(
            [values[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        )

    def beginnings(self, starts: Indices, sizes: Indices) -> Indices:
        return _beginnings(_bounds(_lengths(self._lists(starts + sizes))), starts, sizes)


class _Table(Run):
    """The rows of an Arrow table, or the `chosen` ones in that order. Its memory may be maps of `files`."""

    has_documents = True

    def __init__(
        self,
        source: str,
        table: Any,
        column: str | None,
        files: Sequence[FileVersion],
        chosen: Indices | None = None,
    ) -> None:
        lists = table[name := _choose(source, table.schema, column)]
        # From all over it, since a table may be joined from several. `take` would copy every chunk.
        rows = range(len(table)) if chosen is None else chosen
        if spread := [table.slice(row, 1) for row in rows[:: len(rows) // FIRST_ROWS + 1]]:
            some = pa.concat_tables(spread)
            _check_rows(source, some[name], some[_MASK] if _MASK in table.schema.names else None)
        self._chunks = [values for chunk in lists.chunks if len(values := _values(source, chunk))]
        self._chunk_bounds = _bounds(np.array([len(values) for values in self._chunks], np.int64))
        self._addresses = np.array([values.ctypes.data for values in self._chunks], np.intp)
        lengths, self._files, self._places = _lengths(lists), files, None
        if chosen is not None:
            chosen = chosen[lengths[chosen] > 0]
            self._places, lengths = _bounds(lengths)[chosen], lengths[chosen]
        self._bounds = _bounds(lengths)
        self.source, self.size, self.dtype = source, int(self._bounds[-1]), _dtype(lists.type)

    def read(self, starts: Indices, sizes: Indices) -> Array:
        if self._places is not None:
            documents, within, sizes = cut(self._bounds, starts, sizes)
            starts = self._places[documents] + within
        chunks, starts, sizes = cut(self._chunk_bounds, starts, sizes)
        tokens, width = allocate((int(sizes.sum()),), self.dtype), self.dtype.itemsize
        if not copied(tokens.view(np.uint8), self._addresses[chunks] + starts * width, sizes * width):
            self._check_unchanged()
            pieces = zip(chunks, starts, starts + sizes, strict=True)
            np.concatenate([self._chunks[chunk][start:end] for chunk, start, end in pieces], out=tokens)
        self._check_unchanged()
        return tokens

    def _check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def beginnings(self, starts: Indices, sizes: Indices) -> Indices:
        return _beginnings(self._bounds, starts, sizes)


class Dataset(_Table):
    """Hugging Face's. Its table holds all stored rows: `filter`, `shuffle` and the like only list some."""

    def __init__(self, dataset: Any, column: str | None) -> None:
        if dataset.format["type"] == "custom":
            raise ValueError(
                "the dataset has a transform, which reading its stored tokens would pass over. Apply that "
                "with map(), or remove it with with_format(None)."
            )
        files = [FileVersion.of(Path(each["filename"])) for each in dataset.cache_files]
        chosen = None if dataset._indices is None else np.array(dataset._indices.column(0), np.int64)
        super().__init__("the dataset", dataset.data.table, column, files, chosen)
        self._arguments = dataset, column

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, self._arguments


class ArrowFile(_Table):
    def __init__(self, file: FileVersion, column: str | None) -> None:
        try:
            with file, pa.memory_map(str(file.path)) as mapped:
                whole = mapped.read_buffer()
                if whole[:6].to_pybytes() == b"ARROW1":
                    table = pa.ipc.open_file(whole).read_all()
                elif whole[-8:].to_pybytes() == _END_OF_STREAM:
                    table = pa.ipc.open_stream(whole).read_all()
                else:
                    raise pa.ArrowInvalid("it lacks the mark of a stream's end")
        except (pa.ArrowException, OSError) as error:
            raise_machine_fault(error, file.source)
            raise ValueError(
                f"{file.source} is cut off, damaged or not Arrow: {str(error)!r}. Copy or write it again."
            ) from None
        super().__init__(file.source, table, column, [file])
        self._arguments = file, column

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowFile, self._arguments


def open_parquet(path: Path, column: str | None) -> list[Run]:
    part = Part(path)
    name, groups = _choose(part.source, part.schema, column), RowGroups([part])
    if len(groups):
        masks = groups.read(0, (_MASK,), FIRST_ROWS) if _MASK in part.schema.names else None
        _check_rows(part.source, groups.read(0, (name,), FIRST_ROWS), masks)
    footers = (x.statistics for number in range(len(groups)) for x in groups.stored(number, (_MASK,)))
    if any(x is not None and x.has_min_max and x.min == 0 for x in footers):
        raise padded(part.source, _ZEROS)
    return [_Group(groups, number, name, part.schema.field(name).type) for number in range(len(groups))]


def _choose(source: str, schema: Any, column: str | None) -> str:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    found = [x.name for x in schema if isinstance(x.type, lists) and pa.types.is_integer(x.type.value_type)]
    if not found:
        raise ValueError(
            f"{source} has no column of token lists, only {listed(schema.names)}. Tokenize text once with "
            "`headrace convert DATA OUT --tokenizer NAME_OR_FILE`, and open OUT."
        )
    if (name := column or (found[0] if len(found) == 1 else _USUAL)) not in found:
        raise ValueError(
            f"{source} has no token lists named {name!r}. Choose one of {listed(found)} with column=."
        )
    return name


def _check_rows(source: str, lists: Any, masks: Any) -> None:
    if masks is not None:
        if pc.min(pc.list_flatten(masks)).as_py() == 0:
            raise padded(source, _ZEROS)
    elif len(np.unique(_lengths(lists))) == 1:
        check_unpadded(source, np.asarray(pc.list_flatten(lists)).reshape(len(lists), -1))


def _dtype(kind: Any) -> np.dtype[Any]:
    return np.dtype(str(kind.value_type))


def _values(source: str, lists: Any) -> Array:
    if (values := lists.flatten()).null_count:
        raise ValueError(f"{source} has nulls among its tokens. Remove them, or write it again.")
    return np.asarray(values.to_numpy())


def _lengths(lists: Any) -> Indices:
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy(), np.int64)


def _bounds(lengths: Indices) -> Indices:
    return np.append(0, lengths.cumsum())


def _beginnings(bounds: Indices, starts: Indices, sizes: Indices) -> Indices:
    pieces, documents = spans(bounds.searchsorted(starts), bounds.searchsorted(starts + sizes))
    return placed(bounds[documents], pieces, starts, sizes)
