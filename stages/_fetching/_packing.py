"""Rows as the store's records, and back.

A record is the number of its layout, then the bytes of each array field, then a pickle of any other fields.
The bytes that a value offers as a `PickleBuffer` stand outside the pickle, and are lent rather than copied.
Records pass between the ranks of one job. A cache folder keeps them only for this very version of the code.
"""

import copyreg
import hashlib
import io
import math
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...pipeline._internal import allocate
from ...store._internal import Bytes, Landing, Records, Span
from .._data._columns import Array, Columns
from .._data._parcel import Form, Mould
from .._data._rows import Rows, interleave

HEADER = 8
#: From this size, a row is copied on its own, straight to its place.
_COPIED_SINGLY = 2**12
#: Smaller rows go by way of a buffer of this size, which stays in the cache and needs no fresh pages.
_GATHERED_AT_ONCE = 2**18
#: From this size, a row is worth a message of its own, which lands in its place.
_SENT_SINGLY = 2**17


class Layout(NamedTuple):
    form: Form | Mould
    #: Each field's name, with its type and row shape if it is an array.
    fields: tuple[tuple[str, tuple[np.dtype[Any], tuple[int, ...]] | None], ...]

    @property
    def number(self) -> int:
        """A hash, so that ranks agree on it without asking each other."""
        return int.from_bytes(hashlib.blake2b(repr(self).encode(), digest_size=HEADER).digest(), signed=True)

    @property
    def has_objects(self) -> bool:
        return any(kind is None for _, kind in self.fields)


def layout_of(rows: Rows) -> Layout:
    kinds = [(x.dtype, x.shape[1:]) if _is_plain(x) else None for x in rows.columns.values()]  # type: ignore[union-attr]
    return Layout(rows.form, tuple(zip(rows.columns, kinds, strict=True)))


def _is_plain(column: object) -> bool:
    return isinstance(column, np.ndarray) and not column.dtype.hasobject


def pack(rows: Rows, layout: Layout, count: int) -> Records:
    number = np.full(count, layout.number, np.int64)
    arrays = [_as_bytes(x) for x in (number, *rows.columns.values()) if _is_plain(x)]  # type: ignore[arg-type]
    size = sum(array.shape[1] for array in arrays)
    tails = [
        _pickled(values)
        for values in zip(*(x for x in rows.columns.values() if not _is_plain(x)), strict=True)
    ]
    lengths = size + (
        np.array([sum(map(len, tail)) for tail in tails], np.int64) if tails else np.zeros(count, np.int64)
    )
    records = Records.blank(np.arange(count), lengths)
    if not tails:
        np.concatenate(arrays, axis=1, out=records.data.reshape(count, size))
        return records
    for record, head, tail in zip(records.each(), np.concatenate(arrays, axis=1), tails, strict=True):
        np.concatenate([head, *tail], out=record)
    return records


def landing_for(layouts: dict[int, Layout], count: int, least: int = _SENT_SINGLY) -> Landing | None:
    """Room for the largest field of `count` rows, if it is large and all records so far have been alike."""
    if len(known := list(layouts.items())) != 1 or known[0][1].has_objects:
        return None
    number, layout = known[0]
    sizes = [kind[0].itemsize * math.prod(kind[1]) for _, kind in layout.fields if kind is not None]
    if (size := max(sizes)) < least:
        return None
    span = Span(number, HEADER + sum(sizes[: sizes.index(size)]), size)
    return Landing(span, allocate((count, size), np.dtype(np.uint8)))


def unpack(parts: Sequence[Records], layouts: dict[int, Layout], landing: Landing | None) -> Rows:
    """New columns from records that together answer one request."""
    if len(known := list(layouts.values())) == 1:
        return _unpack(parts, known[0], landing)
    parts = [landing.restored(part) if landing and part.cut else part for part in parts]
    numbers = np.empty(sum(len(part.rows) for part in parts), np.int64)
    for part in parts:
        numbers[part.rows] = part.block(HEADER).view(np.int64)
    answers = []
    for number in np.unique(numbers).tolist():
        places = (numbers == number).cumsum() - 1
        alike = [part.pick(numbers[part.rows] == number).at(places) for part in parts]
        answers.append(_unpack([part for part in alike if len(part.rows)], layouts[number], None))
    return interleave(answers, numbers)


def _unpack(parts: Sequence[Records], layout: Layout, landing: Landing | None) -> Rows:
    count = sum(len(part.rows) for part in parts)
    columns: Columns = {}
    offset = HEADER
    lists = []
    for name, kind in layout.fields:
        if kind is None:
            lists.append(objects := [None] * count)
            columns[name] = objects
        elif landing is not None and landing.span[1:] == (offset, kind[0].itemsize * math.prod(kind[1])):
            columns[name] = landing.target.view(kind[0]).reshape(count, *kind[1])
            size = _copy_field([part for part in parts if not part.cut], offset, landing.target)
            # In a record that was cut, the later fields stand that much earlier.
            parts = [part._replace(starts=part.starts - size) if part.cut else part for part in parts]
            offset += size
        else:
            columns[name] = array = allocate((count, *kind[1]), kind[0])
            offset += _copy_field(parts, offset, _as_bytes(array))
    if lists:
        for part in parts:
            for row, record in zip(part.rows.tolist(), part.each(), strict=True):
                for objects, value in zip(lists, _unpickled(record[offset:].data), strict=True):
                    objects[row] = value
    return Rows(columns, layout.form)


def _copy_field(parts: Sequence[Records], offset: int, target: Bytes) -> int:
    size: int = target.shape[1]
    for part in parts:
        if size >= _COPIED_SINGLY:
            for row, start in zip(part.rows.tolist(), (part.starts + offset).tolist(), strict=True):
                target[row] = part.data[start : start + size]
        elif size:
            items, step = target.view(f"V{size}")[:, 0], _GATHERED_AT_ONCE // size
            for first in range(0, len(part.rows), step):
                some = slice(first, first + step)
                items[part.rows[some]] = part.items(size)[part.starts[some] + offset]
    return size


def _as_bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).reshape(len(array), math.prod(array.shape[1:])).view(np.uint8)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch's own pickle is slow, and holds the whole of the tensor that a row is a view of."""
    try:
        return torch.from_numpy, (tensor.numpy(),)
    except (TypeError, RuntimeError):
        return tensor.detach().clone().__reduce_ex__(5)  # type: ignore[no-untyped-call]


def _pickled(values: tuple[Any, ...]) -> list[memoryview]:
    """How many buffers are lent, their sizes, those buffers, and the pickle."""
    lent: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        # Arrays are copied, since the user's code may change them.
        if immutable := isinstance(buffer.raw().obj, bytes):
            lent.append(buffer.raw())
        return not immutable

    pickler = pickle.Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=stays_inside)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    try:
        pickler.dump(values)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"the store cannot keep this reader's samples ({error}). Return arrays, numbers, text and "
            "containers of those, or pass store=None."
        ) from error
    sizes = struct.pack(f"={1 + len(lent)}I", len(lent), *map(len, lent))
    return [memoryview(sizes), *lent, stream.getbuffer()]


def _unpickled(tail: memoryview) -> Any:
    (count,) = struct.unpack_from("=I", tail)
    at, lent = 4 + 4 * count, []
    for size in struct.unpack_from(f"={count}I", tail, 4):
        lent.append(tail[at : at + size])
        at += size
    return pickle.loads(tail[at:], buffers=lent)
