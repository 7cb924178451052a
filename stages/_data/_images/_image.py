"""An image as a row of a column: its file's bytes, or its pixels as a store keeps them."""

from dataclasses import dataclass, fields
from pickle import PickleBuffer
from typing import Any, SupportsIndex

import numpy as np

from .._columns import Array, Column
from .._encoded import Encoded, Undecodable
from .._extras import require
from . import _pillow
from ._headers import image_kind
from ._jpeg import OpenJpeg


class EncodedImage(Encoded):
    """A JPEG, PNG, WebP, BMP, TIFF or GIF file. Its methods raise `Undecodable` if the bytes are at fault."""

    def decode(self) -> Array:
        """Upright uint8 RGB, channels first."""
        return self.values().transpose(2, 0, 1).copy()

    def values(self) -> Array:
        """As in `Pixels`, at full size."""
        opened = self.open()
        return opened.pixels().values if isinstance(opened, OpenJpeg) else opened

    def open(self) -> OpenJpeg | Array:
        """Its `values`, unless it is a JPEG, which can be decoded smaller once its size is known."""
        if (kind := image_kind(self.data)) == "JPEG":
            return OpenJpeg(self)
        if kind:
            self.data = bytes(self.data)
            return _pillow.decode(self, kind)
        if not self.data:
            raise Undecodable(self, "the file is empty (0 bytes)")
        raise Undecodable(
            self,
            f"it is not a JPEG, PNG, WebP, BMP, TIFF or GIF image: it starts with {bytes(self.data[:24])!r}",
        )

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """This lets a store lend the data, of which a crop reads only a part. It is then a memoryview."""
        data, *others = (getattr(self, field.name) for field in fields(self))
        return type(self), (PickleBuffer(data) if int(protocol) >= 5 else bytes(data), *others)


@dataclass(eq=False)
class RawImage(EncodedImage):
    """`data` holds the `values` themselves. They stay channels last, which is twice as fast to resize."""

    size: tuple[int, int]

    def open(self) -> Array:
        return np.frombuffer(self.data, np.uint8).reshape(*self.size, 3)


def as_raw_images(column: Column) -> Column:
    """`column` with its image files decoded, for a store to keep."""
    if not isinstance(column, list):
        return column
    return [_raw(row) if isinstance(row, EncodedImage) else row for row in column]


def _raw(image: EncodedImage) -> RawImage:
    values = image.values()
    return RawImage(values.tobytes(), image.place, values.shape[:2])


def require_decoders() -> None:
    """Raise the error with the install command now, not at the first batch."""
    _pillow.import_plugins()
    require("simplejpeg", extra="images")
