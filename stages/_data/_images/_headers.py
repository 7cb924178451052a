"""What an image file says of itself: its format, its size and which way is up.

The last is in its EXIF data, a TIFF file without pixels. Pillow's parser for that takes longer than resizing
an image does, and warns about tags that do not matter here.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .._columns import Array
from .._encoded import Encoded, Undecodable

#: Where Pillow too begins to suspect a decompression bomb. One such image takes 267 MB.
MOST_PIXELS = 89_000_000
#: Enough for `image_kind`.
HEAD_BYTES = 18
#: Names that promise an image. Which format it has is still told by its content.
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".dib", ".tif", ".tiff", ".gif")

_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<WebP>RIFF.{4}WEBP)|(?P<GIF>GIF8[79]a)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)",
    re.DOTALL,
)
_ORIENTATION = 0x0112
#: The bytes in one value of each TIFF type, by its number.
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4), 1))


class Contents(NamedTuple):
    """What a file's pixels are."""

    dtype: str
    #: The axes before the height and width. A palette is one band, and only a TIFF's alpha counts.
    planes: tuple[int, ...]
    #: Whether 8-bit RGB shows all of it but alpha.
    is_picture: bool


def image_kind(head: bytes) -> str | None:
    """The format of a file that starts with `head`, if it is an image."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def cut_off(file: Encoded) -> Undecodable:
    return Undecodable(file, f"the file ends after {len(file.data):,} bytes")


def check_size(file: Encoded, height: int, width: int) -> None:
    if not 0 < height * width <= MOST_PIXELS:
        claim = f"its header claims {width:,} x {height:,} pixels"
        raise Undecodable(file, f"{claim}, outside the limits of 1 to {MOST_PIXELS:,}")


def orientation_of(exif: bytes) -> int:
    """From 1 to 8. Where it is missing or broken, viewers show the pixels as they are stored, which is 1."""
    exif = exif.removeprefix(b"Exif\0\0")
    try:
        for tag, kind, _, value in _entries(exif):
            if tag == _ORIENTATION:
                (number,) = struct.unpack_from(_order(exif) + ("I" if kind == 4 else "H"), value)
                return int(number) if 1 <= number <= 8 else 1
    except struct.error:
        pass
    return 1


def swaps_axes(orientation: int) -> bool:
    return orientation > 4


def mirrors(orientation: int) -> tuple[bool, bool]:
    """Whether the rows, and whether the columns, are reversed once any swap of the axes is made."""
    return orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)


def upright(pixels: Array, orientation: int) -> Array:
    """A view of (height, width, channels) pixels, turned as a viewer shows them."""
    rows, columns = mirrors(orientation)
    pixels = pixels.swapaxes(0, 1) if swaps_axes(orientation) else pixels
    return pixels[:: -1 if rows else 1, :: -1 if columns else 1]


def directory_is_whole(tiff: bytes) -> bool:
    """Whether a TIFF's first directory, and the values that it points to, lie inside the file."""
    if b"+" in tiff[2:4]:  # BigTIFF has another layout.
        return True
    try:
        for _, kind, count, value in _entries(tiff):
            size = count * _TYPE_BYTES.get(kind, 0)
            if size > 4 and struct.unpack(_order(tiff) + "I", value)[0] + size > len(tiff):
                return False
    except struct.error:
        return False
    return True


def _order(tiff: bytes) -> str:
    return "<" if tiff.startswith(b"II") else ">"


def _entries(tiff: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """The first directory's tags, each with its type, its count, and its value or that value's offset."""
    order = _order(tiff)
    (start,) = struct.unpack_from(order + "I", tiff, 4)
    (count,) = struct.unpack_from(order + "H", tiff, start)
    end = start + 2 + 12 * count
    for offset in range(start + 2, end, 12):
        yield struct.unpack_from(order + "HHI4s", tiff, offset)
    struct.unpack_from("I", tiff, end)  # A directory ends with the offset of the next.
