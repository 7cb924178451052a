"""A column of token lists, each of which is a document."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._data._columns import Array, Indices
from ..._data._machine import raise_machine_fault
from ..._data._reader import listed
from .._tables._row_groups import Part, RowGroups
from .._versions import FileVersion
from ._runs import Joined, Run, Stored, cut, placed, spans

_USUAL, _MASK = "input_ids", "attention_mask"
#: So many rows at the start of a source are looked at for padding.
_FIRST_ROWS = 256


class _Group(Run):
    """A Parquet row group. Its footer counts the tokens."""

    has_documents = compressed = True

    def __init__(self, groups: RowGroups, number: int, name: str, kind: Any) -> None:
        self._groups, self._number, self._name = groups, number, name
        self.source, self.dtype = f"row group {number} of {groups.source(number)}", _dtype(kind)
        (stored,) = groups.stored(number, (name,))
        self.size = stored.num_values
        # An empty list takes the place of one value.
        if stored.statistics is None or stored.statistics.null_count != 0:
            self.size = len(_values(self.source, groups.read(number, (name,))))

    def _lists(self) -> Any:
        lists = self._groups.read(self._number, (self._name,))
        if len(lists.flatten()) != self.size:
            raise ValueError(
                f"{self.source} holds {len(lists.flatten()):,} tokens, but its footer counts {self.size:,}. "
                "Write the file again, without empty lists."
            )
        return lists

    def read(self, starts: Indices, sizes: Indices) -> Array:
        return _gathered(_values(self.source, self._lists()).to_numpy(), starts, sizes)

    def beginnings(self, starts: Indices, sizes: Indices) -> Indices:
        return _beginnings(_bounds(_lengths(self._lists())), starts, sizes)


class _Held(Run):
    """Tokens in memory."""

    def __init__(self, source: str, values: Array) -> None:
        self.source, self.size, self.dtype, self._values = source, len(values), values.dtype, values

    def read(self, starts: Indices, sizes: Indices) -> Array:
        return _gathered(self._values, starts, sizes)


class _Documents(Run):
    """The documents that lie end to end in `run`, or those that are `chosen`, in that order."""

    has_documents = True

    def __init__(self, run: Run, lengths: Indices, chosen: Indices | None = None) -> None:
        self._run, self._places = run, None
        if chosen is not None:
            chosen = chosen[lengths[chosen] > 0]
            self._places, lengths = _bounds(lengths)[chosen], lengths[chosen]
        self._bounds = _bounds(lengths)
        self.source, self.size, self.dtype = run.source, int(self._bounds[-1]), run.dtype

    def read(self, starts: Indices, sizes: Indices) -> Array:
        if self._places is not None:
            documents, within, sizes = cut(self._bounds, starts, sizes)
            starts = self._places[documents] + within
        return self._run.read(starts, sizes)

    def beginnings(self, starts: Indices, sizes: Indices) -> Indices:
        return _beginnings(self._bounds, starts, sizes)


def open_parquet(path: Path, column: str | None) -> list[Run]:
    part = Part(path)
    name, groups = _choose(part.source, part.schema, column), RowGroups([part])
    if _MASK in part.schema.names and len(groups):
        _check_unpadded(part.source, part.read(0, _MASK, _FIRST_ROWS))
    return [_Group(groups, number, name, part.schema.field(name).type) for number in range(len(groups))]


def open_arrow(path: Path, column: str | None) -> list[Run]:
    file = FileVersion.of(path)
    runs, lengths = _in_arrow_file(file, column)
    return [_Documents(Joined(file.source, runs), lengths)]


def open_dataset(dataset: Any, column: str | None) -> list[Run]:
    """A dataset's table holds all its stored rows. `filter`, `shuffle` and their like only list some."""
    source = "the dataset"
    if dataset.format["type"] == "custom":
        raise ValueError(
            "the dataset has a transform, which reading its stored tokens would pass over. Apply that with "
            "map(), or remove it with with_format(None)."
        )
    table, chosen = dataset.data.table, dataset._indices
    name = _choose(source, table.schema, column)
    if _MASK in table.schema.names:
        _check_unpadded(source, table[_MASK].slice(0, _FIRST_ROWS))
    runs, lengths = _in_chunks(source, table[name].chunks)
    # Arrow has mapped its files, and would crash on one that is rewritten.
    files = [FileVersion.of(Path(each["filename"])) for each in dataset.cache_files]
    if (stored := _as_in_files(dataset.data, files, name)) is not None:
        runs = stored
    places = None if chosen is None else chosen.column(0).to_numpy().astype(np.int64)
    return [_Documents(Joined(source, runs), lengths, places)]


def _as_in_files(table: Any, files: Sequence[FileVersion], name: str) -> list[Run] | None:
    return None


def _in_arrow_file(file: FileVersion, column: str | None) -> tuple[list[Run], Indices]:
    try:
        with file, pa.memory_map(str(file.path)) as mapped:
            whole = mapped.read_buffer()
            is_stream = whole[:6].to_pybytes() != b"ARROW1"
            table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(whole).read_all()
            if _MASK in table.schema.names:
                _check_unpadded(file.source, table[_MASK].slice(0, _FIRST_ROWS))
            return _in_chunks(file.source, table[_choose(file.source, table.schema, column)].chunks)
    except (pa.ArrowException, OSError) as error:
        raise_machine_fault(error, file.source)
        raise ValueError(
            f"{file.source} is cut off, damaged or not Arrow: {str(error)!r}. Copy or write it again."
        ) from None


def _in_chunks(source: str, chunks: Sequence[Any]) -> tuple[list[Run], Indices]:
    runs: list[Run] = [_Held(source, _values(source, lists).to_numpy()) for lists in chunks]
    return runs, np.concatenate([np.empty(0, np.int64), *map(_lengths, chunks)])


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


def _check_unpadded(source: str, masks: Any) -> None:
    if pc.min(pc.list_flatten(masks)).as_py() == 0:
        raise ValueError(
            f"{source} is padded (its {_MASK!r} has zeros), and the padding would be packed as if it were "
            "text. Tokenize it without padding."
        )


def _dtype(kind: Any) -> np.dtype[Any]:
    return np.dtype(str(kind.value_type))


def _values(source: str, lists: Any) -> Any:
    if (values := lists.flatten()).null_count:
        raise ValueError(f"{source} has nulls among its tokens. Remove them, or write it again.")
    return values


def _lengths(lists: Any) -> Indices:
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy(), np.int64)


def _bounds(lengths: Indices) -> Indices:
    return np.append(0, lengths.cumsum())


def _gathered(values: Array, starts: Indices, sizes: Indices) -> Array:
    return np.concatenate(
        [values[a:b] for a, b in zip(starts.tolist(), (starts + sizes).tolist(), strict=True)]
    )


def _beginnings(bounds: Indices, starts: Indices, sizes: Indices) -> Indices:
    pieces, documents = spans(bounds.searchsorted(starts), bounds.searchsorted(starts + sizes))
    return placed(bounds[documents], pieces, starts, sizes)
