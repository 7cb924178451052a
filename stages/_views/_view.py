"""Readers that are made of other readers.

A view reads nothing itself. It says which rows of its parts make up its own, so that a loader can go straight
to the readers at the bottom, its *leaves*, whatever kind each is.
"""

import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._data._columns import Columns, Indices
from .._data._encoded import all_decoded
from .._data._grids import Axes
from .._data._memory import TensorsReader, arrays_reader, is_xarray
from .._data._parcel import Form
from .._data._reader import Reader, checked_indices
from .._data._returned import checked_samples
from .._data._rows import Rows, read_batch, read_sample, reads_async, reads_batches, whole_samples
from .._data._series import Series
from .._data._tensors import as_sample


class View(Reader):
    parts: Sequence[Any]
    #: Whether what a part's `__getitem__` returned passes untouched.
    keeps_samples_whole = False
    #: Whether it is a random choice of its part's samples.
    random = False
    #: How far apart two of its samples may lie that hold the same row of its part.
    overlap = 0
    #: Whether its samples are tiles of rows.
    tiled = False

    @abstractmethod
    def route(self, indices: Indices) -> list[tuple[Any, Indices]]:
        """The parts to ask for these samples, each with its own indices."""

    @abstractmethod
    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        """These samples, from what each routed part gave."""

    def narrowed(self) -> Reader | None:
        """If its rows are all tokens, a reader with the same leaves that gives them yet to be `widened`."""
        return None

    def axes(self) -> Axes:
        return {name: axes for part in self.parts[::-1] for name, axes in axes_of(part).items()}

    def _rows(self, indices: Indices) -> Rows:
        plan = plan_reads(self, indices)
        return plan.assemble(iter([_read_now(leaf, wanted) for leaf, wanted in plan.reads]))

    def read_stored(self, indices: Indices) -> Columns:
        if not len(indices):
            first = self.read_stored(checked_indices([0], len(self)))
            return {name: column[:0] for name, column in first.items()}
        return self._rows(indices).stacked().columns

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        columns, form = self._rows(checked_indices([index + len(self) if index < 0 else index], len(self)))
        if form is Form.WHOLE:
            return checked_samples(columns["samples"])[0]
        return as_sample({name: column[0] for name, column in all_decoded(columns).items()}, form)


class Plan(NamedTuple):
    #: Leaves, and the indices to ask each for.
    reads: list[tuple[Any, Indices]]
    #: Takes the answers, in the order of `reads`.
    assemble: Callable[[Iterator[Rows]], Rows]


def plan_reads(reader: Any, indices: Indices) -> Plan:
    if not isinstance(reader, View):
        return Plan([(reader, indices)], next)
    plans = [plan_reads(part, wanted) for part, wanted in reader.route(indices)]
    return Plan(
        [read for plan in plans for read in plan.reads],
        lambda answers: reader.join(indices, [plan.assemble(answers) for plan in plans]),
    )


def leaves(reader: Any) -> list[Any]:
    """The distinct readers at the bottom of `reader`."""
    if not isinstance(reader, View):
        return [reader]
    return list({id(leaf): leaf for part in reader.parts for leaf in leaves(part)}.values())


def narrowed(reader: object) -> Reader | None:
    return reader.narrowed() if isinstance(reader, View) else None


def follow_tensors(reader: Any) -> None:
    """Let each `TensorDataset` at the bottom of `reader` give the tensors that it has now."""
    for leaf in leaves(reader):
        if isinstance(leaf, TensorsReader):
            leaf.follow()


def image_fields(reader: Any) -> set[str]:
    """The fields that leaves may give encoded."""
    encoding = [leaf for leaf in leaves(reader) if isinstance(leaf, Reader) and leaf.encodes]
    return {name for leaf in encoding for name, field in leaf.fields.items() if len(field.shape) == 3}


def first_missing(reader: Any, field: str | None = None) -> str | None:
    """Where the first missing value is, in the tables at the bottom of `reader`."""
    places = (leaf.first_missing(field) for leaf in leaves(reader) if isinstance(leaf, Reader))
    return next(filter(None, places), None)


def _read_now(leaf: Any, indices: Indices) -> Rows:
    if reads_async(leaf):
        raise TypeError(
            f"{type(leaf).__name__} is an async reader, so its samples come only through a Loader"
        )
    if reads_batches(leaf):
        return read_batch(leaf, indices)
    return whole_samples([read_sample(leaf, index) for index in indices.tolist()])


def as_reader(data: Any) -> Any:
    """`data` itself if it is a reader, or a reader over it if it is arrays in memory."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise TypeError(f"{data!r} is a path, not a reader; pass open_data({data!r})")
    if is_xarray(data):
        raise TypeError(
            f"an xarray {type(data).__name__} is not a reader; pass open_data(it), which knows its dimensions"
        )
    if (reader := arrays_reader(data)) is not None:
        return reader
    readable = reads_batches(data) or hasattr(data, "__getitem__")
    if isinstance(data, type) or not readable or not hasattr(data, "__len__"):
        raise TypeError(
            f"{data if isinstance(data, type) else type(data).__name__} is not a reader: a reader is an "
            "object with __len__, and either read(indices) or __getitem__(index)"
        )
    return data


def earlier_readings(reader: object) -> tuple[str, ...]:
    """The options under which it and its parts would read as they did in version 0.1."""
    own = reader.earlier_reading if isinstance(reader, Reader) else ()
    parts = reader.parts if isinstance(reader, View) else ()
    return tuple(dict.fromkeys([*own, *(note for part in parts for note in earlier_readings(part))]))


def overlap_of(reader: object) -> int:
    """How far apart two of its samples may lie that hold the same stored value."""
    return reader.overlap + max(map(overlap_of, reader.parts)) if isinstance(reader, View) else 0


def cuts_documents(reader: object) -> bool:
    parts = reader.parts if isinstance(reader, View) else ()
    return isinstance(reader, Reader) and (reader.cuts_documents or any(map(cuts_documents, parts)))


def is_tiled(reader: object) -> bool:
    return isinstance(reader, View) and (reader.tiled or any(map(is_tiled, reader.parts)))


def axes_of(reader: object) -> Axes:
    return reader.axes() if isinstance(reader, Reader) else {}


def series_of(reader: object) -> Series:
    return reader.series() if isinstance(reader, Reader) else Series()


def fields_of(reader: object) -> Mapping[str, Any] | None:
    """The description that a built-in reader, or a view of such readers, gives of itself."""
    return getattr(reader, "fields", None) if isinstance(reader, Reader) else None
