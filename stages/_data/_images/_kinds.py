"""The image formats, told by their first bytes, and the faults that any of them can have."""

import re

from .._extras import require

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


class Fault(Exception):
    """What is wrong with an image's bytes, worded to follow "it could not be decoded: "."""


def image_kind(head: bytes) -> str | None:
    """The format of a file that starts with `head`, if it is an image."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def require_decoders() -> None:
    """Raise the error with the install command now, not at the first batch."""
    require("PIL.Image", extra="images")
    require("simplejpeg", extra="images")


def unknown_kind(data: bytes) -> Fault:
    if not data:
        return Fault("the file is empty (0 bytes)")
    return Fault(f"it is not a JPEG, PNG, WebP, BMP, TIFF or GIF image: it starts with {data[:24]!r}")


def cut_off(data: bytes) -> Fault:
    return Fault(f"the file ends after {len(data):,} bytes")


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MOST_PIXELS:
        raise Fault(
            f"its header claims {width:,} x {height:,} pixels, outside the limits of 1 to {MOST_PIXELS:,}"
        )
