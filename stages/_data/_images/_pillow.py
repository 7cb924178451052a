"""Pillow's part: PNG, WebP, BMP, GIF, unusual JPEGs and TIFFs, and images that a user's reader has opened."""

import contextlib
import ctypes
import importlib
import io
import struct
import sys
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from .._columns import Array, Column, stack
from .._encoded import Encoded, Undecodable
from .._extras import require
from .._machine import raise_machine_fault
from ._headers import Contents, check_size, cut_off, directory_is_whole, orientation_of, upright

_PLUGINS = {"JPEG": "Jpeg", "PNG": "Png", "WebP": "WebP", "BMP": "Bmp", "TIFF": "Tiff", "GIF": "Gif"}
_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262
#: Where a PNG has its bits per value. The next byte has the bit 2 for colour, and 4 for alpha.
_PNG_DEPTH = 24
#: The tags that give the offsets and the lengths of a TIFF's strips, and of its tiles.
_PIECES = ((273, 279), (324, 325))


def import_plugins() -> None:
    """A child that was forked while a thread was importing one would wait for that thread for ever."""
    for name in ("Image", "ImageFile", *(f"{name}ImagePlugin" for name in _PLUGINS.values())):
        # Since Python 3.15, these would be imported at their first use.
        for lazy in getattr(require(f"PIL.{name}", extra="images"), "__lazy_modules__", ()):
            with contextlib.suppress(ImportError):
                importlib.import_module(lazy)


def decode(file: Encoded, kind: str) -> Array:
    """(height, width, 3) uint8, upright unless it is a JPEG, whose header the caller has read."""
    with _opened(file, kind) as picture:
        if kind == "TIFF":
            _prepare_tiff(picture, file)
        picture.load()  # This turns a TIFF upright.
        return upright(_rgb(picture, file), _orientation(picture, kind))


def has_16_bits(file: Encoded, kind: str) -> bool:
    """Of a colour PNG, Pillow would keep only the upper 8."""
    return kind == "PNG" and file.data[_PNG_DEPTH : _PNG_DEPTH + 1] == b"\x10"


def contents(file: Encoded, kind: str) -> Contents:
    with _opened(file, kind) as picture:
        if has_16_bits(file, kind):
            require("imagecodecs._png", extra="images", needed_by=file.place)
            return Contents("uint16", (3 if file.data[_PNG_DEPTH + 1] & 2 else 1,), False)
        return Contents("uint8", (1 if picture.mode in ("1", "L", "LA", "P") else 3,), True)


def stored(file: Encoded, kind: str, keeps_alpha: bool) -> Array:
    """The file's own numbers, such as a palette's indices, upright and with the bands first."""
    with _opened(file, kind) as picture:
        picture.load()  # EXIF data may follow the pixels.
        if has_16_bits(file, kind):
            values = require("imagecodecs", extra="images", needed_by=file.place).png_decode(file.data)
            keeps_alpha &= bool(file.data[_PNG_DEPTH + 1] & 4)  # libpng makes a band of a transparent colour
        else:
            values = np.asarray(picture.convert("L")) // 255 if picture.mode == "1" else np.asarray(picture)
        values = upright(np.atleast_3d(values), _orientation(picture, kind)).transpose(2, 0, 1)
        return values[:-1] if len(values) in (2, 4) and not keeps_alpha else values


def _orientation(picture: Any, kind: str) -> int:
    return orientation_of(picture.info.get("exif", b"")) if kind in ("PNG", "WebP") else 1


@contextlib.contextmanager
def _opened(file: Encoded, kind: str) -> Iterator[Any]:
    name = _PLUGINS[kind]
    # Unlike `Image.open`, a plugin keeps the reason for a failure, and leaves the limit on size to us.
    opener = getattr(require(f"PIL.{name}ImagePlugin", extra="images"), f"{name}ImageFile")
    try:
        _check_container(file, kind)
        with opener(io.BytesIO(file.data)) as picture:
            check_size(file, picture.height, picture.width)
            yield picture
    except (Undecodable, ModuleNotFoundError):
        raise
    except Exception as error:  # Pillow's parsers raise many types.
        raise_machine_fault(error, file.place)
        if "truncated" in str(error).lower():
            raise cut_off(file) from None
        reason = f"its {kind} data is damaged, or of a kind that Pillow cannot read ({error})"
        raise Undecodable(file, reason) from None


def _rgb(picture: Any, file: Encoded) -> Array:
    if picture.mode.startswith("I;16"):  # Pillow's own conversion would clip these.
        tags = getattr(picture, "tag_v2", {})
        white = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
        grey = ((np.asarray(picture).astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
        return np.repeat((~grey if tags.get(_PHOTOMETRIC) == 0 else grey)[..., None], 3, axis=2)
    if picture.mode in ("I", "F"):
        raise Undecodable(
            file,
            "its pixels are floats, signed or 32-bit integers, which have no agreed white to scale to "
            "(without images='rgb', they are kept as they are)",
        )
    picture.info.pop("transparency", None)  # Alpha is dropped, and Pillow would warn of that.
    return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))


def _check_container(file: Encoded, kind: str) -> None:
    """Find what Pillow would pass over, warn about, or report without its cause."""
    if kind == "PNG":
        _check_png(file)
    elif kind == "WebP":
        _check_webp(file)
    elif kind == "TIFF" and not directory_is_whole(file.data):
        raise cut_off(file)


def _check_png(file: Encoded) -> None:
    data, at, name = file.data, 8, b""
    while name != b"IEND":
        end = at + 8 + int.from_bytes(data[at : at + 4])
        if end + 4 > len(data):
            raise cut_off(file)
        name = data[at + 4 : at + 8]
        if name == b"IHDR":
            width, height = struct.unpack_from(">II", data, at + 8)
            check_size(file, height, width)
        if zlib.crc32(memoryview(data)[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise Undecodable(file, f"its PNG data is damaged (the chunk at byte {at:,} fails its checksum)")
        at = end + 4


def _check_webp(file: Encoded) -> None:
    data = file.data
    if int.from_bytes(data[4:8], "little") + 8 > len(data):
        raise cut_off(file)
    if data[12:16] == b"VP8X":  # libwebp allocates this canvas before Pillow tells its size.
        width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
        check_size(file, height, width)


def _prepare_tiff(picture: Any, file: Encoded) -> None:
    for offsets, lengths in _PIECES:
        pieces = zip(picture.tag_v2.get(offsets, ()), picture.tag_v2.get(lengths, ()), strict=False)
        if any(offset + length > len(file.data) for offset, length in pieces):
            raise cut_off(file)
    _silence_libtiff()


@cache
def _silence_libtiff() -> None:
    """libtiff prints each error that Pillow then raises, and Pillow has no switch for that."""
    with contextlib.suppress(AttributeError, OSError):  # A static build hides the function.
        ctypes.CDLL(require("PIL._imaging", extra="images").__file__).TIFFSetErrorHandler(None)


def pictures_to_arrays(column: Column) -> Column:
    """`column` with any PIL images as arrays, channels first, and stacked where they agree in shape."""
    # Pillow is no dependency: whoever made such an image has imported it.
    pillow = sys.modules.get("PIL.Image")
    if not isinstance(column, list) or not (picture := getattr(pillow, "Image", None)):
        return column
    if not any(isinstance(row, picture) for row in column):
        return column
    return stack([_channels_first(row) if isinstance(row, picture) else row for row in column])


def _channels_first(picture: Any) -> Array:
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
