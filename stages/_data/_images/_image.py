"""An image as a row of a column: its file's bytes, or its pixels as a store keeps them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pickle import PickleBuffer
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from .._columns import Array, Column
from .._encoded import Encoded, Undecodable
from . import _jpeg, _pillow
from ._exif import mirrors, swaps_axes, upright
from ._kinds import Fault, image_kind, unknown_kind


class Pixels(NamedTuple):
    """An upright image. Its full-size pixel edge `y` lies at `(y + margin[0]) / reduction` in `values`."""

    #: (height, width, 3) uint8. It may be a read-only or strided view.
    values: Array
    reduction: int
    #: A reduced JPEG is rounded up to whole pixels, and turning it can bring the excess to the top or left.
    margin: tuple[int, int]


class EncodedImage(Encoded):
    """A JPEG, PNG, WebP, BMP, TIFF or GIF file. Its methods raise `Undecodable` if the bytes are at fault."""

    def decode(self) -> Array:
        """Upright uint8 RGB, channels first."""
        return self.values().transpose(2, 0, 1).copy()

    def values(self) -> Array:
        """As in `Pixels`, at full size."""
        opened = self.open()
        return opened.pixels().values if isinstance(opened, OpenJpeg) else opened

    def open(self) -> "OpenJpeg | Array":
        """Its `values`, unless it is a JPEG, which can be decoded smaller once its size is known."""
        with _blamed(self):
            kind = image_kind(self.data)
            if kind is None:
                raise unknown_kind(self.data)
            return OpenJpeg(self) if kind == "JPEG" else _pillow.decode(self.data, kind)


@dataclass(eq=False)
class RawImage(EncodedImage):
    """`data` holds the `values` themselves. They stay channels last, which is twice as fast to resize."""

    size: tuple[int, int]

    def open(self) -> Array:
        return np.frombuffer(self.data, np.uint8).reshape(*self.size, 3)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # This lets a store lend the pixels, of which a crop reads only a part.
        data = PickleBuffer(self.data) if int(protocol) >= 5 else bytes(self.data)
        return RawImage, (data, self.place, self.size)


def as_raw_images(column: Column) -> Column:
    """`column` with its image files decoded, for a store to keep."""
    if not isinstance(column, list):
        return column
    return [_raw(row) if isinstance(row, EncodedImage) else row for row in column]


def _raw(image: EncodedImage) -> RawImage:
    values = image.values()
    return RawImage(values.tobytes(), image.place, values.shape[:2])


class OpenJpeg:
    """A JPEG of which only the header has been read. Its `size` is the upright one."""

    def __init__(self, image: EncodedImage) -> None:
        self._image = image
        self._header = header = _jpeg.read_header(image.data)
        height, width = header.height, header.width
        self.size = (width, height) if swaps_axes(header.orientation) else (height, width)

    def pixels(self, reduction: int = 1) -> Pixels:
        """The image, smaller by `reduction` (1, 2, 4 or 8) unless Pillow has to decode it."""
        with _blamed(self._image):
            values = _jpeg.decode(self._image.data, self._header, reduction)
            if values is None:
                values, reduction = _pillow.decode(self._image.data, "JPEG"), 1
        rows, columns = mirrors(self._header.orientation)
        margin = (-self.size[0] % reduction * rows, -self.size[1] % reduction * columns)
        return Pixels(upright(values, self._header.orientation), reduction, margin)


@contextmanager
def _blamed(image: EncodedImage) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise Undecodable(image, str(fault)) from None
