"""What each field of image files is decoded to: photographs, class numbers, or the values as they are stored.

A few of the field's files decide for all. One that is unlike them is an error when it is decoded.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from .._data._columns import Columns, Indices
from .._data._encoded import Encoded, Undecodable
from .._data._images import Contents, EncodedImage, Reading
from .._data._machine import is_machine_fault
from .._data._named import Fields
from .._data._reader import Reader, chunks_of, listed, name_of
from ._many import Wrapper

_CHOICES = ("auto", "rgb", "stored")
_FILES_SEEN = 9
_PHOTOGRAPH = (3, None, None)
_TARGET = re.compile(r"label|response|target|mask|seg|annot|truth|trimap|class|(?<![a-z])(gt|ann|y)(?![a-z])")
_INPUT = re.compile(r"sample|image|img|input|frame|jpe?g|(?<![a-z])x(?![a-z])")


def checked_choice(images: Any) -> str:
    if not isinstance(images, str) or images not in _CHOICES:
        raise ValueError(f"images is {images!r}, but must be one of {listed(_CHOICES)}")
    return images


def with_images(reader: Reader, parts: Sequence[Reader], fields: Fields | None, images: str) -> Reader:
    """`reader`, which joins the readers in `parts`, with its images read as the option `images` says."""
    names = [name for name, x in reader.fields.items() if reader.encodes and x.shape[-3:] == _PHOTOGRAPH]
    if not names and fields is None and images != "auto":
        raise TypeError(f"images={images!r} was given, but {name_of(reader)} has no images. Leave it out.")
    if names and images == "rgb":
        return _Marked(reader, dict.fromkeys(names, "rgb"))
    seen = {name: found for name in names if (found := _contents(parts, name))}
    roles = {name: _is_target(name, str((fields or {}).get(name, name))) for name in seen}
    has_input = any(roles[name] is False or _most(found).planes == (3,) for name, found in seen.items())
    readings = {}
    for name, found in seen.items():
        if (is_target := roles[name]) is None:  # such as `png` beside `jpg`
            is_target = has_input and _most(found).planes == (1,)
        if reading := _reading(name, found, is_target, images == "stored"):
            readings[name] = reading
    if not readings:
        return reader
    marked = _Marked(reader, readings)
    if images == "auto":
        marked.earlier_reading += (f"images='rgb' reads the images in {listed(readings)} as version 0.1 did",)
    return marked


def _is_target(field: str, column: str) -> bool | None:
    """By the field's name, or else by the name of what fills it. None if neither tells."""
    for name in (field.lower(), column.lower()):
        if _TARGET.search(name) or _INPUT.search(name):
            return bool(_TARGET.search(name))
    return None


def _reading(field: str, found: list[Contents], is_target: bool, stored: bool) -> Reading | None:
    """None for photographs."""
    if is_target and 2 * len(single := [x.dtype for x in found if x.planes == (1,)]) >= len(found):
        # Cross-entropy takes no channel axis, and a response is compared with an output that has one.
        return Reading(np.result_type(*single).name, (1,) if field == "responses" else (), is_target)
    if not stored and 2 * sum(x.is_picture and x.planes in ((1,), (3,)) for x in found) >= len(found):
        return None
    usual = _most(found)
    alike = [x.planes for x in found if x.dtype == usual.dtype and len(x.planes) == len(usual.planes)]
    planes = tuple(None if stored or len(set(axis)) > 1 else axis[0] for axis in zip(*alike, strict=True))
    return Reading(usual.dtype, planes, is_target, keeps_alpha=stored)


def _most(found: list[Contents]) -> Contents:
    return Counter(found).most_common(1)[0][0]


def _contents(parts: Sequence[Reader], field: str) -> list[Contents]:
    """Of a few files, which are the same on every rank. A damaged one is reported when its sample is read."""
    found: list[Contents] = []
    for part in _spread(len(parts)):
        for image in _some_images(parts[part], field):
            with suppress(Undecodable):
                found.append(image.contents())
        if len(found) >= _FILES_SEEN:
            break
    return found


def _some_images(reader: Reader, field: str) -> Iterator[EncodedImage]:
    if first_files := getattr(reader, "first_files", None):  # where reading a sample costs far more
        yield from _images_in(first_files(field, _FILES_SEEN))
        return
    chunks = chunks_of(reader) if reader.whole_chunks else None
    for index in _spread(len(reader) if chunks is None or len(chunks) == 1 else int(chunks[1])):
        try:
            yield from _images_in(reader.read_stored(np.array([index]))[field])
        except (OSError, ValueError) as error:
            if is_machine_fault(error):
                raise


def _spread(count: int) -> list[int]:
    return sorted({(2 * at + 1) * count // (2 * _FILES_SEEN) for at in range(_FILES_SEEN if count else 0)})


def _images_in(rows: Any) -> Iterator[EncodedImage]:
    for row in rows if isinstance(rows, list) else ():
        if isinstance(row, Encoded):
            yield from (part for part in row.parts() if isinstance(part, EncodedImage))
        else:
            yield from _images_in(row)


class _Marked(Wrapper):
    """A reader whose images carry their field's reading, through the store and to other ranks."""

    def __init__(self, reader: Reader, readings: Mapping[str, Reading | Literal["rgb"]]) -> None:
        super().__init__(reader)
        self._readings = readings
        self.fields = fields = dict(reader.fields)
        for name, reading in readings.items():
            if isinstance(reading, Reading):
                shape = (*fields[name].shape[:-3], *reading.planes, None, None)
                fields[name] = replace(fields[name], shape=shape, dtype=np.dtype(reading.dtype))

    def __repr__(self) -> str:
        return repr(self._reader)

    def read_stored(self, indices: Indices) -> Columns:
        columns = self._reader.read_stored(indices)
        for name, reading in self._readings.items():
            for image in _images_in(columns[name]):
                image.reading = reading
        return columns
