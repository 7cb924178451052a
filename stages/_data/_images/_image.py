"""An image as a row of a column: its file's bytes, or its pixels as a store keeps them."""

from dataclasses import dataclass, fields
from pickle import PickleBuffer
from typing import Any, Literal, SupportsIndex

import numpy as np

from .._columns import Array, Column
from .._encoded import Encoded, Undecodable
from .._extras import require
from . import _pillow
from ._headers import Contents, image_kind
from ._jpeg import OpenJpeg
from ._reading import Reading, unlike
from ._tiff import OpenTiff


@dataclass(eq=False)
class EncodedImage(Encoded):
    """A JPEG, PNG, WebP, BMP, TIFF or GIF file. Its methods raise `Undecodable` if the bytes are at fault."""

    #: None is for 8-bit photographs, and refuses other files. "rgb" makes such a photograph of any file.
    reading: Reading | Literal["rgb"] | None = None

    @property
    def is_photograph(self) -> bool:
        """Whether it decodes to uint8 RGB. Only then may `values` and `open` be called."""
        return not isinstance(self.reading, Reading)

    def decode(self) -> Array:
        """Upright, with the height and width last."""
        if isinstance(self.reading, Reading):
            return self.reading.fitted(self, self._stored(self.reading.keeps_alpha))
        return self.values().transpose(2, 0, 1).copy()

    def values(self) -> Array:
        """As in `Pixels`, at full size."""
        opened = self.open()
        return opened.pixels().values if isinstance(opened, OpenJpeg) else opened

    def open(self) -> OpenJpeg | Array:
        """Its `values`, unless it is a JPEG, which can be decoded smaller once its size is known."""
        if (kind := self._kind()) == "JPEG":
            return OpenJpeg(self)
        if self.reading is None and kind == "TIFF":
            tiff = OpenTiff(self)
            self._check_picture(tiff.contents)
            if tiff.is_plain:
                pixels = tiff.values().transpose(1, 2, 0)
                return np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        elif self.reading is None and _pillow.has_16_bits(self, kind):
            self._check_picture(self.contents())
        return _pillow.decode(self, kind)

    def contents(self) -> Contents:
        """From the header alone."""
        if (kind := self._kind()) == "JPEG":
            return Contents("uint8", (1 if OpenJpeg(self).is_grey else 3,), True)
        return OpenTiff(self).contents if kind == "TIFF" else _pillow.contents(self, kind)

    def _check_picture(self, contents: Contents) -> None:
        if not contents.is_picture:
            raise unlike(self, contents, "8-bit pictures")

    def _stored(self, keeps_alpha: bool) -> Array:
        if (kind := self._kind()) == "JPEG":
            jpeg = OpenJpeg(self)
            return jpeg.pixels().values.transpose(2, 0, 1)[: 1 if jpeg.is_grey else 3]
        return OpenTiff(self).values() if kind == "TIFF" else _pillow.stored(self, kind, keeps_alpha)

    def _kind(self) -> str:
        if (kind := image_kind(self.data)) == "JPEG":
            return kind
        if kind:
            self.data = bytes(self.data)
            return kind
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
    """`data` holds the pixels. A photograph's stay channels last, which is twice as fast to resize."""

    shape: tuple[int, ...] = ()

    def decode(self) -> Array:
        if isinstance(self.reading, Reading):
            return np.frombuffer(self.data, self.reading.dtype).reshape(self.shape).copy()
        return super().decode()

    def open(self) -> Array:
        return np.frombuffer(self.data, np.uint8).reshape(self.shape)


def as_raw_images(column: Column) -> Column:
    """`column` with its image files decoded, for a store to keep."""
    if not isinstance(column, list):
        return column
    return [_raw(row) if isinstance(row, EncodedImage) else row for row in column]


def _raw(image: EncodedImage) -> RawImage:
    values = image.values() if image.is_photograph else image.decode()
    return RawImage(values.tobytes(), image.place, image.reading, values.shape)


def require_decoders() -> None:
    """Raise the error with the install command now, not at the first batch."""
    _pillow.import_plugins()
    require("simplejpeg", extra="images")
