"""PNG, WebP, BMP, TIFF, GIF and unusual JPEGs, through Pillow."""

import contextlib
import ctypes
import io
import struct
import zlib
from functools import cache
from typing import Any

import numpy as np

from .._columns import Array
from .._extras import require
from ._exif import directory_is_whole, orientation_of, upright
from ._kinds import Fault, check_size, cut_off

_PLUGINS = {"JPEG": "Jpeg", "PNG": "Png", "WebP": "WebP", "BMP": "Bmp", "TIFF": "Tiff", "GIF": "Gif"}
_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262
#: The tags that give the offsets and the lengths of a TIFF's strips, and of its tiles.
_PIECES = ((273, 279), (324, 325))


def decode(data: bytes, kind: str) -> Array:
    """(height, width, 3) uint8, upright unless it is a JPEG, whose header the caller has read."""
    name = _PLUGINS[kind]
    # Unlike `Image.open`, a plugin keeps the reason for a failure, and leaves the limit on size to us.
    opener = getattr(require(f"PIL.{name}ImagePlugin", extra="images"), f"{name}ImageFile")
    try:
        _check_container(data, kind)
        with opener(io.BytesIO(data)) as picture:
            check_size(picture.height, picture.width)
            if kind == "TIFF":
                _prepare_tiff(picture, data)
            picture.load()  # This turns a TIFF upright.
            exif = picture.info.get("exif", b"") if kind in ("PNG", "WebP") else b""
            return upright(_rgb(picture), orientation_of(exif))
    except (Fault, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types.
        if "truncated" in str(error).lower():
            raise cut_off(data) from None
        raise Fault(f"its {kind} data is damaged, or of a kind that Pillow cannot read ({error})") from None


def _rgb(picture: Any) -> Array:
    if picture.mode.startswith("I;16"):  # Pillow's own conversion would clip these.
        tags = getattr(picture, "tag_v2", {})
        white = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
        grey = ((np.asarray(picture).astype(np.uint32) * 255 + white // 2) // white).astype(np.uint8)
        return np.repeat((~grey if tags.get(_PHOTOMETRIC) == 0 else grey)[..., None], 3, axis=2)
    if picture.mode in ("I", "F"):
        raise Fault(
            "its pixels are floats, signed or 32-bit integers, which have no agreed white to scale to "
            "(.npy, Zarr and HDF5 files keep such values as they are)"
        )
    picture.info.pop("transparency", None)  # Alpha is dropped, and Pillow would warn of that.
    return np.asarray(picture if picture.mode == "RGB" else picture.convert("RGB"))


def _check_container(data: bytes, kind: str) -> None:
    """Find what Pillow would pass over, warn about, or report without its cause."""
    if kind == "PNG":
        _check_png(data)
    elif kind == "WebP":
        _check_webp(data)
    elif kind == "TIFF" and not directory_is_whole(data):
        raise cut_off(data)


def _check_png(data: bytes) -> None:
    at, name = 8, b""
    while name != b"IEND":
        end = at + 8 + int.from_bytes(data[at : at + 4])
        if end + 4 > len(data):
            raise cut_off(data)
        name = data[at + 4 : at + 8]
        if name == b"IHDR":
            width, height = struct.unpack_from(">II", data, at + 8)
            check_size(height, width)
        if zlib.crc32(memoryview(data)[at + 4 : end]) != int.from_bytes(data[end : end + 4]):
            raise Fault(f"its PNG data is damaged (the chunk at byte {at:,} fails its checksum)")
        at = end + 4


def _check_webp(data: bytes) -> None:
    if int.from_bytes(data[4:8], "little") + 8 > len(data):
        raise cut_off(data)
    if data[12:16] == b"VP8X":  # libwebp allocates this canvas before Pillow tells its size.
        check_size(int.from_bytes(data[27:30], "little") + 1, int.from_bytes(data[24:27], "little") + 1)


def _prepare_tiff(picture: Any, data: bytes) -> None:
    for offsets, lengths in _PIECES:
        pieces = zip(picture.tag_v2.get(offsets, ()), picture.tag_v2.get(lengths, ()), strict=False)
        if any(offset + length > len(data) for offset, length in pieces):
            raise cut_off(data)
    _silence_libtiff()


@cache
def _silence_libtiff() -> None:
    """libtiff prints each error that Pillow then raises, and Pillow has no switch for that."""
    with contextlib.suppress(AttributeError, OSError):  # A static build hides the function.
        ctypes.CDLL(require("PIL._imaging", extra="images").__file__).TIFFSetErrorHandler(None)
