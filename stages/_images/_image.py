"""An image file's bytes, as a row of a column."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from .._columns import Array
from .._encoded import Encoded, Undecodable
from . import _jpeg, _pillow
from ._exif import mirrors, swaps_axes, upright
from ._kinds import Fault, image_kind, unknown_kind


class Pixels(NamedTuple):
    """An upright image. Its full-size pixel edge `y` lies at `(y + margin[0]) / reduction` in `values`."""

    #: (height, width, 3) uint8. It may be a read-only or strided view.
    values: Array
    reduction: int = 1
    #: A reduced JPEG is rounded up to whole pixels, and turning it can bring the excess to the top or left.
    margin: tuple[int, int] = (0, 0)


class EncodedImage(Encoded):
    """A JPEG, PNG, WebP, BMP, TIFF or GIF file. Its methods raise `Undecodable` if the bytes are at fault."""

    def decode(self) -> Array:
        """Upright uint8 RGB, channels first."""
        return self.open().pixels().values.transpose(2, 0, 1).copy()

    def open(self) -> "OpenImage":
        return OpenImage(self)


class OpenImage:
    """An image whose upright `size` is known. A JPEG is not yet decoded, since it can be decoded smaller."""

    def __init__(self, image: EncodedImage) -> None:
        self._image = image
        self._data = bytes(image.data)
        self._content: _jpeg.Header | Array
        with self._blamed():
            kind = image_kind(self._data)
            if kind is None:
                raise unknown_kind(self._data)
            if kind == "JPEG":
                self._content = header = _jpeg.read_header(self._data)
                self.size = _turned((header.height, header.width), header.orientation)
            else:
                self._content = values = _pillow.decode(self._data, kind)
                self.size = (values.shape[0], values.shape[1])

    def pixels(self, reduction: int = 1) -> Pixels:
        """The image, smaller by `reduction` (1, 2, 4 or 8) if that makes decoding cheaper."""
        if isinstance(header := self._content, np.ndarray):
            return Pixels(header)
        with self._blamed():
            values = _jpeg.decode(self._data, header, reduction)
            if values is None:
                values, reduction = _pillow.decode(self._data, "JPEG"), 1
        rows, columns = mirrors(header.orientation)
        margin = (-self.size[0] % reduction * rows, -self.size[1] % reduction * columns)
        return Pixels(upright(values, header.orientation), reduction, margin)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            raise Undecodable(self._image, str(fault)) from None


def _turned(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (size[1], size[0]) if swaps_axes(orientation) else size
