"""From Arrow's types to arrays and lists."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._data._columns import Array, Column, Indices, join, take
from ..._data._images import HEAD_BYTES, EncodedImage, image_kind, require_decoders
from ._reader import FIRST_ROWS, TableColumn, first_true
from ._row_groups import RowGroups
from ._several_images import SeveralImages

#: A column's name, then the names of the struct members that lead to the values.
ColumnPath = tuple[str, ...]


def open_column(
    groups: RowGroups, path: ColumnPath, kind: Any, *, is_label: bool, as_stored: bool
) -> TableColumn:
    leaf, depth = _plain_type(kind), 0
    while _is_list(leaf):
        leaf, depth = _plain_type(leaf.value_type), depth + 1
    if (dtype := _dtype(leaf)) is not None:
        shape = _common_shape(groups, path) if depth else ()
        if shape is not None and isinstance(kind, pa.FixedShapeTensorType):
            return _Tensors(groups, path, dtype, kind)
        if shape is not None or depth == 1:
            return _Numbers(groups, path, dtype, (None,) if shape is None else shape)
    is_bytes = leaf in (pa.binary(), pa.large_binary(), pa.binary_view())
    may_be_images = not as_stored and depth < 2 and (is_bytes or is_file_struct(leaf))
    if may_be_images and _starts_with_image(groups, path):
        require_decoders()
        if depth:
            return _ImageLists(groups, path, np.dtype(np.uint8), (None, 3, None, None))
        return _Images(groups, path, np.dtype(np.uint8), (3, None, None))
    if not depth and (leaf in (pa.string(), pa.large_string(), pa.string_view()) or (is_bytes and is_label)):
        return _Text(groups, path, np.dtype(str), ())
    return _Objects(groups, path, np.dtype(object), (None,) * bool(depth))


def is_file_struct(kind: Any) -> bool:
    """How Hugging Face's datasets store an image."""
    return bool(pa.types.is_struct(kind)) and {member.name for member in kind} == {"bytes", "path"}


class _ParquetColumn(TableColumn):
    whole_chunks = True

    def __init__(
        self, groups: RowGroups, path: ColumnPath, dtype: np.dtype[Any], shape: tuple[int | None, ...]
    ) -> None:
        self._groups, self._path = groups, path
        self.shape, self.dtype = (int(groups.starts[-1]), *shape), dtype

    @abstractmethod
    def _convert(self, array: Any, group: int, rows: Indices) -> Column:
        """`array` holds these rows of the group."""

    def take(self, indices: Indices) -> Column:
        if not len(indices):
            is_array = self.dtype.kind not in "OU" and None not in self.shape
            return np.empty((0, *self.row_shape), self.dtype) if is_array else []
        starts = self._groups.starts
        owners = starts.searchsorted(indices, side="right") - 1
        order = np.argsort(owners, kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        parts = []
        for group, wanted in zip(numbers.tolist(), np.split(indices[order], firsts[1:]), strict=True):
            rows = wanted - starts[group]
            parts.append(self._convert(_read(self._groups, group, self._path, rows), group, rows))
        return take(join(parts), np.argsort(order))

    def some_values(self) -> Column:
        if self.dtype.kind not in "OU" or not len(self._groups):
            return []
        array = _plain(self._groups.read(0, self._path, FIRST_ROWS))
        return self._convert(array, 0, np.arange(len(array)))

    def first_missing(self) -> int | None:
        for group, array in enumerate(_all(self._groups, self._path)):
            if (row := self._first_missing_in(array)) is not None:
                return int(self._groups.starts[group]) + row
        return None

    def _first_missing_in(self, array: Any) -> int | None:
        return first_true(np.asarray(array.is_null()))

    def _describe(self, group: int) -> str:
        return f"column {'.'.join(self._path)!r} of {self._groups.source(group)}"


class _Objects(_ParquetColumn):
    def _convert(self, array: Any, group: int, rows: Indices) -> Column:
        return list(array.to_pylist())


class _Text(_ParquetColumn):
    def _convert(self, array: Any, group: int, rows: Indices) -> Column:
        try:
            return list(array.cast(pa.large_string()).fill_null("").to_pylist())
        except (pa.ArrowInvalid, UnicodeDecodeError):
            raise ValueError(
                f"{self._describe(group)} holds bytes that are not UTF-8 text. Choose another column."
            ) from None

    def _first_missing_in(self, array: Any) -> int | None:
        return first_true(np.asarray(pc.binary_length(array).fill_null(0)) == 0)


class _Images(_ParquetColumn):
    encodes = True

    def _convert(self, array: Any, group: int, rows: Indices) -> Column:
        column = self._describe(group)
        return [
            EncodedImage(data or b"", f"row {row} of row group {group} (both counted from 0), {column}")
            for data, row in zip(_file_bytes(array).to_pylist(), rows.tolist(), strict=True)
        ]


class _ImageLists(_Images):
    def _convert(self, array: Any, group: int, rows: Indices) -> Column:
        counts = pc.list_value_length(array).fill_null(0).to_numpy()
        images = iter(super()._convert(array.flatten(), group, rows.repeat(counts)))
        return [SeveralImages(list(islice(images, count))) for count in counts.tolist()]


class _Numbers(_ParquetColumn):
    """Numbers or times, alone or in lists."""

    def __init__(
        self, groups: RowGroups, path: ColumnPath, dtype: np.dtype[Any], shape: tuple[int | None, ...]
    ) -> None:
        if dtype.kind in "biu" and _may_have_nulls(groups, path):
            has_nulls = any(_values(array).null_count for array in _all(groups, path))
            dtype = np.dtype(np.float64) if has_nulls else dtype
        super().__init__(groups, path, dtype, shape)

    def _convert(self, array: Any, group: int, rows: Indices) -> Column:
        values = self._flat(_values(array), group)
        if None in self.shape:
            ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy())
            return [row.copy() for row in np.split(values, ends[:-1])]
        if (found := _shape(array)) != self.shape[1:]:
            raise ValueError(
                f"{self._describe(group)} has lists of shape {self.shape[1:]} in its first row group, but "
                f"{found or 'uneven ones'} in row group {group}. Write it again with larger row groups."
            )
        return values.reshape(len(array), *found)

    def _flat(self, values: Any, group: int) -> Array:
        if pa.types.is_decimal(values.type):
            # Through text, because Arrow's direct cast does not always give the nearest float.
            values = values.cast(pa.string())
        if self.dtype == np.float64:
            try:
                values = values.cast(pa.float64())
            except pa.ArrowInvalid as error:
                raise ValueError(
                    f"{self._describe(group)} has nulls, so it is read as floats, but a value would lose "
                    f"digits ({error}). Fill the nulls, or leave the column out of fields."
                ) from None
        return np.asarray(values.to_numpy(zero_copy_only=False), self.dtype)

    def _first_missing_in(self, array: Any) -> int | None:
        place = first_true(np.asarray(_values(array).is_null(nan_is_null=True)))
        parents = []
        while _is_list(array.type):
            parents.append(pc.list_value_length(array).fill_null(0).to_numpy().cumsum())
            array = array.flatten()
        for ends in reversed(parents):
            place = None if place is None else int(ends.searchsorted(place, side="right"))
        return place


class _Tensors(_Numbers):
    """Arrow's tensors are stored flat, with their shape and the order of their axes in the type."""

    def __init__(self, groups: RowGroups, path: ColumnPath, dtype: np.dtype[Any], kind: Any) -> None:
        self._stored, order = tuple(kind.shape), kind.permutation or range(len(kind.shape))
        self._axes = (0, *(axis + 1 for axis in order))
        super().__init__(groups, path, dtype, tuple(self._stored[axis] for axis in order))

    def _convert(self, array: Any, group: int, rows: Indices) -> Column:
        values = self._flat(_values(array), group).reshape(len(array), *self._stored)
        return np.ascontiguousarray(values.transpose(self._axes))


def _is_list(kind: Any) -> bool:
    lists = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
    return isinstance(kind, lists) and not pa.types.is_map(kind)


def _plain_type(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def _dtype(kind: Any) -> np.dtype[Any] | None:
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return np.dtype(np.float64)
    tests = ("boolean", "integer", "floating", "timestamp", "date", "duration")
    if any(getattr(pa.types, f"is_{test}")(kind) for test in tests):
        dtype: np.dtype[Any] = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
        return dtype
    return None


def _read(groups: RowGroups, group: int, path: ColumnPath, rows: Indices | None = None) -> Any:
    # All its rows in order are a store's read, which comes only once.
    whole = rows is not None and np.array_equal(
        rows, np.arange(groups.starts[group + 1] - groups.starts[group])
    )
    return _plain(groups.read(group, path, keep=not whole), None if whole else rows)


def _plain(array: Any, rows: Indices | None = None) -> Any:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    # Arrow cannot take rows of its view types.
    if wider := {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(array.type):
        array = array.cast(wider)
    array = array if rows is None else array.take(rows)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _all(groups: RowGroups, path: ColumnPath) -> Iterator[Any]:
    return (_read(groups, group, path) for group in range(len(groups)))


def _values(array: Any) -> Any:
    while _is_list(array.type):
        array = array.flatten()
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _shape(array: Any) -> tuple[int, ...] | None:
    """The shape that all rows share, if they do."""
    shape = []
    while _is_list(array.type):
        lengths = pc.list_value_length(array).unique().to_pylist()
        if len(lengths) != 1 or not lengths[0]:
            return None
        shape.append(lengths[0])
        array = array.flatten()
    return tuple(shape)


def _common_shape(groups: RowGroups, path: ColumnPath) -> tuple[int, ...] | None:
    """The first row group's shape, if the footer's counts for the others agree with it."""
    if not len(groups) or (shape := _shape(_read(groups, 0, path))) is None:
        return None
    for group, rows in enumerate(np.diff(groups.starts).tolist()):
        if sum(stored.num_values for stored in groups.stored(group, path)) != rows * math.prod(shape):
            return None
    if _may_have_nulls(groups, path) and any(_shape(array) != shape for array in _all(groups, path)):
        return None
    return shape


def _may_have_nulls(groups: RowGroups, path: ColumnPath) -> bool:
    """The footer counts empty lists as nulls too, and need not count at all."""
    return any(
        stored.statistics is None or stored.statistics.null_count != 0
        for group in range(len(groups))
        for stored in groups.stored(group, path)
    )


def _file_bytes(array: Any) -> Any:
    return pc.struct_field(array, "bytes") if pa.types.is_struct(array.type) else array


def _starts_with_image(groups: RowGroups, path: ColumnPath) -> bool:
    """The first row groups may hold none, as where some samples are text alone."""
    files = (_file_bytes(_values(array)).drop_null() for array in _all(groups, path))
    first = next((each[0].as_py() for each in files if len(each)), None)
    return isinstance(first, bytes) and image_kind(first[:HEAD_BYTES]) is not None
