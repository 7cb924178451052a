"""One member of each sample, as a variable. The extension tells how to decode it."""

import gzip
import io
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..._data._columns import Array, Column, Indices, native
from ..._data._images import SUFFIXES, EncodedImage, require_decoders
from ..._data._variable import Variable
from .._class_numbers import class_number, is_numeric
from .._numpy import read_header
from ._index import kind_of
from ._keys import CLASS_EXTENSIONS
from ._shard import Shard

IMAGE_EXTENSIONS = tuple(suffix.removeprefix(".") for suffix in SUFFIXES)
_MOST_GUNZIPPED_BYTES = 2**28


class Member(Variable):
    """Bytes as they are stored, which is how pickles and unknown kinds stay. Subclasses decode them.

    Each sample has one of `extensions` at most.
    """

    dtype: np.dtype[Any] = np.dtype(object)

    def __init__(self, source: str, shard: Shard, extensions: Sequence[str]) -> None:
        self.source, self._shard, self._extensions = source, shard, extensions
        self._members = [shard.index.members[extension] for extension in extensions]
        self.shape = (len(shard.index.keys),)
        self.mean_bytes = sum(int(members.sizes.sum()) for members in self._members) // len(shard.index.keys)
        self._describe()

    def _describe(self) -> None:
        """Set `shape` and `dtype`."""

    def _decode(self, data: bytes, place: str) -> Any:
        return data

    def first(self, count: int) -> list[Any]:
        """Those of the first samples' values that can be decoded, at little cost."""
        values = []
        for extension, members in zip(self._extensions, self._members, strict=True):
            rows = members.samples < min(each.samples[0] for each in self._members) + count
            pieces = self._shard.glance(members.offsets[rows], members.sizes[rows])
            for sample, data in zip(members.samples[rows].tolist(), pieces, strict=True):
                with suppress(ValueError):
                    values.append(self._value(data, sample, extension))
        return values

    def take(self, indices: Indices) -> Column:
        values: list[Any] = [None] * len(indices)
        for extension, members, (places, rows) in zip(
            self._extensions, self._members, self._find(indices), strict=True
        ):
            pieces = self._shard.read(members.offsets[rows], members.sizes[rows])
            for at, data in zip(places.tolist(), pieces, strict=True):
                values[at] = self._value(data, indices[at], extension)
        return values

    def _value(self, data: bytes, sample: int, extension: str) -> Any:
        place = self._place(sample, extension)
        try:
            return self._decode(_gunzip(data) if extension.endswith(".gz") else data, place)
        except (ValueError, EOFError, OSError, zlib.error, RecursionError) as error:
            raise ValueError(f"{place} could not be decoded: {error}") from error

    def _find(self, indices: Indices) -> list[tuple[Indices, Indices]]:
        """For each extension: which of `indices` have it, and their rows among its members."""
        found, missing = [], np.ones(len(indices), bool)
        for members in self._members:
            rows = members.samples.searchsorted(indices).clip(max=len(members.samples) - 1)
            present = members.samples[rows] == indices
            found.append((np.flatnonzero(present), rows[present]))
            missing &= ~present
        if missing.any():
            raise ValueError(
                f"{self._shard.key(indices[missing][0])!r} in {self.source} has no "
                f"{' or '.join(repr('.' + extension) for extension in self._extensions)} member. "
                "Add it, remove the sample, or choose other members with fields=."
            )
        return found

    def _place(self, sample: int, extension: str) -> str:
        return f"{f'{self._shard.key(sample)}.{extension}'!r} in {self.source}"


class _Images(Member):
    encodes = True

    def _describe(self) -> None:
        require_decoders()
        self.shape, self.dtype = (*self.shape, 3, None, None), np.dtype(np.uint8)

    def _decode(self, data: bytes, place: str) -> EncodedImage:
        return EncodedImage(data, place)


class _Text(Member):
    def _describe(self) -> None:
        self.dtype = np.dtype(str)

    def _decode(self, data: bytes, place: str) -> str:
        return data.decode("utf-8-sig")


class _Json(Member):
    def _decode(self, data: bytes, place: str) -> Any:
        return json.loads(data)


class _Arrays(Member):
    def _describe(self) -> None:
        layouts = self._members[0].layouts
        ranks = {len(layout.shape) for layout in layouts}
        if len(ranks) == 1 and all(layout.dtype.kind in "biufc" for layout in layouts):
            axes = map(set, zip(*(layout.shape for layout in layouts), strict=True))
            self.shape += tuple(lengths.pop() if len(lengths) == 1 else None for lengths in axes)
            self.dtype = np.result_type(*{layout.dtype for layout in layouts}).newbyteorder("=")

    def _decode(self, data: bytes, place: str) -> Array:
        layout = read_header("it", file := io.BytesIO(data), len(data))
        array = native(layout.view(data, file.tell()))
        return np.array(array, None if self.dtype.hasobject else self.dtype, order="C")

    def take(self, indices: Indices) -> Column:
        rows = super().take(indices)
        if self.dtype.hasobject or None in self.shape:
            return rows
        return np.array(rows, self.dtype).reshape(len(rows), *self.shape[1:])


class _Classes(Member):
    """Whole numbers, or names if most are not numbers. They come from the index."""

    may_be_numbers = True

    def _describe(self) -> None:
        texts = self._members[0].texts
        assert texts is not None
        self._texts = self._values = texts
        self._valid, self.dtype = texts != "", np.dtype(str)
        # Fractions and lists of numbers count as numeric, so that they are refused and not taken for names.
        if self.may_be_numbers and 2 * sum(map(is_numeric, texts.tolist())) >= self._valid.sum():
            numbers = list(map(class_number, texts.tolist()))
            self._valid = np.array([number is not None for number in numbers])
            self._values, self.dtype = np.array([x or 0 for x in numbers], np.int64), np.dtype(np.int64)

    def take(self, indices: Indices) -> Array:
        ((_, rows),) = self._find(indices)
        if not (valid := self._valid[rows]).all():
            raise ValueError(
                f"{self._place(indices[~valid][0], self._extensions[0])} holds "
                f"{self._texts[rows[~valid][0]][:40]!r}, which is not a class: one whole number, or a name "
                "among names. Repair or remove it, or list the names in classes=."
            )
        values: Array = self._values[rows]
        return values


class _Names(_Classes):
    may_be_numbers = False


_KINDS: dict[str, type[Member]] = {
    **dict.fromkeys(IMAGE_EXTENSIONS, _Images),
    **dict.fromkeys(CLASS_EXTENSIONS, _Classes),
    **dict.fromkeys(("txt", "text", "transcript"), _Text),
    **dict.fromkeys(("json", "jsn"), _Json),
    "npy": _Arrays,
}


def member(source: str, shard: Shard, extensions: Sequence[str], named: bool) -> Member:
    """With `named`, classes are names even if they look like numbers."""
    kind = _KINDS.get(kind_of(extensions[0]), Member)
    return (_Names if named and kind is _Classes else kind)(source, shard, extensions)


def _gunzip(data: bytes) -> bytes:
    pieces, size = [], 0
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while piece := file.read(2**16):
            if (size := size + len(piece)) > _MOST_GUNZIPPED_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {_MOST_GUNZIPPED_BYTES:,} bytes")
            pieces.append(piece)
    return b"".join(pieces)
