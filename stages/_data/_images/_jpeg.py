"""JPEG through libjpeg-turbo, which releases the GIL and reports damage that Pillow passes over."""

import re
import struct
from typing import NamedTuple

from .._columns import Array
from .._extras import require
from ._exif import orientation_of
from ._kinds import Fault, check_size, cut_off

_MARKER = re.compile(rb"\xff([^\x00\xff\x01\xd0-\xd8])")
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_APP1, _SCAN = 0xE1, 0xDA
_END = b"\xff\xd9"
#: libjpeg's words for cameras' harmless habits, and TurboJPEG's for layouts that only libjpeg reads.
_UNUSUAL = re.compile("subsampling|JFIF revision|Invalid SOS param|Adobe color transform|bad ICC marker")
_PADDED = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


class Header(NamedTuple):
    """The size is as stored, before `orientation` is applied."""

    height: int
    width: int
    components: int
    orientation: int
    #: Where the compressed pixels start.
    scan: int
    #: Stray bytes between the header's segments, which do no harm but make libjpeg complain.
    gaps: list[slice]


def read_header(data: bytes) -> Header:
    frame, orientation, at = None, None, 2
    gaps = []
    try:
        while match := _MARKER.search(data, at):
            if match.start() > at:
                gaps.append(slice(at, match.start()))
            marker, start = match[1][0], match.end() + 2
            at = match.end() + struct.unpack_from(">H", data, match.end())[0]
            if marker in _FRAMES:
                frame = struct.unpack_from(">BHHB", data, start)
            elif marker == _APP1 and orientation is None and data.startswith(b"Exif\0\0", start):
                orientation = orientation_of(data[start:at])
            elif marker == _SCAN:
                break
        else:
            raise cut_off(data)
    except struct.error:
        raise cut_off(data) from None
    if frame is None:
        raise Fault("its JPEG header gives no size")
    bits, height, width, components = frame
    check_size(height, width)
    if bits != 8:
        raise Fault(f"it is a JPEG of {bits} bits per value, and only those of 8 can be read")
    return Header(height, width, components, orientation or 1, at, gaps)


def decode(data: bytes, header: Header, reduction: int) -> Array | None:
    """RGB pixels as stored, each standing for `reduction` (1, 2, 4 or 8) squared. None if Pillow must try.

    The whole file is always decoded, so whether it is refused does not depend on what is wanted of it.
    """
    if data.rfind(_END, header.scan) < 0:
        raise cut_off(data)
    try:
        pixels: Array = require("simplejpeg", extra="images").decode_jpeg(
            _without(data, header.gaps),
            "CMYK" if header.components == 4 else "RGB",
            min_height=-(-header.height // reduction) if reduction > 1 else 0,
            min_width=-(-header.width // reduction) if reduction > 1 else 0,
            min_factor=reduction,
        )
    except ValueError as error:
        if _UNUSUAL.search(str(error)) or _only_padded(data, header, str(error)):
            return None
        raise Fault(f"its JPEG data is damaged ({error})") from None
    # Pillow knows which programs store their inks inverted.
    return None if header.components == 4 else pixels


def _without(data: bytes, gaps: list[slice]) -> bytes:
    if not gaps:
        return data
    starts, ends = [0, *(gap.stop for gap in gaps)], [*(gap.start for gap in gaps), len(data)]
    return b"".join(data[start:end] for start, end in zip(starts, ends, strict=True))


def _only_padded(data: bytes, header: Header, complaint: str) -> bool:
    """Bytes left over after the last pixel mean that the decoder lost its way, unless they are zeros."""
    match = _PADDED.search(complaint)
    end = data.find(_END, header.scan)
    return match is not None and not any(data[end - int(match[1]) : end])
