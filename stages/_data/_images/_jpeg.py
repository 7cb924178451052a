"""JPEG through libjpeg-turbo, which releases the GIL and reports damage that Pillow passes over."""

import re
import struct
from typing import NamedTuple

from .._columns import Array
from .._encoded import Encoded, Undecodable
from .._extras import require
from .._machine import raise_machine_fault
from . import _pillow
from ._headers import check_size, cut_off, mirrors, orientation_of, swaps_axes, upright

_MARKER = re.compile(rb"\xff([^\x00\xff\x01\xd0-\xd8])")
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_APP1, _SCAN = 0xE1, 0xDA
_END = b"\xff\xd9"
#: libjpeg's words for cameras' harmless habits, and TurboJPEG's for layouts that only libjpeg reads.
_UNUSUAL = re.compile("subsampling|JFIF revision|Invalid SOS param|Adobe color transform|bad ICC marker")
_PADDED = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


class Pixels(NamedTuple):
    """An upright image. Its full-size pixel edge `y` lies at `(y + margin[0]) / reduction` in `values`."""

    #: (height, width, 3) uint8. It may be a read-only or strided view.
    values: Array
    reduction: int
    #: A reduced JPEG is rounded up to whole pixels, and turning it can bring the excess to the top or left.
    margin: tuple[int, int]


class OpenJpeg:
    """A JPEG of which only the header has been read. Its `size` is the upright one."""

    def __init__(self, file: Encoded) -> None:
        self._file = file
        self._header = header = _read_header(file)
        self.orientation, self.stored_size = header.orientation, (header.height, header.width)
        self.size = self.stored_size[::-1] if swaps_axes(header.orientation) else self.stored_size
        self.is_grey = header.components == 1
        #: The file, as libjpeg takes it without complaint.
        self.data = _without(file.data, header.gaps) if header.gaps else file.data

    def pixels(self, reduction: int = 1) -> Pixels:
        """The image, smaller by `reduction` (1, 2, 4 or 8) unless Pillow has to decode it."""
        values = _decode(self._file, self._header, reduction)
        if values is None:
            values, reduction = _pillow.decode(self._file, "JPEG"), 1
        rows, columns = mirrors(self._header.orientation)
        margin = (-self.size[0] % reduction * rows, -self.size[1] % reduction * columns)
        return Pixels(upright(values, self._header.orientation), reduction, margin)


class _Header(NamedTuple):
    """The size is as stored, before `orientation` is applied."""

    height: int
    width: int
    components: int
    orientation: int
    #: Where the compressed pixels start.
    scan: int
    #: Stray bytes between the header's segments, which do no harm but make libjpeg complain.
    gaps: list[slice]


def _read_header(file: Encoded) -> _Header:
    data, gaps = file.data, []
    frame, orientation, at = None, None, 2
    try:
        while match := _MARKER.search(data, at):
            if (found := match.start()) > at:
                gaps.append(slice(at, found))
            marker, start, at = (
                data[found + 1],
                found + 4,
                found + 2 + 256 * data[found + 2] + data[found + 3],
            )
            if marker in _FRAMES:
                frame = struct.unpack_from(">BHHB", data, start)
            elif marker == _APP1 and orientation is None and data[start : start + 6] == b"Exif\0\0":
                orientation = orientation_of(bytes(data[start:at]))
            elif marker == _SCAN:
                break
        else:
            raise cut_off(file)
    except (IndexError, struct.error):
        raise cut_off(file) from None
    if frame is None:
        raise Undecodable(file, "its JPEG header gives no size")
    bits, height, width, components = frame
    check_size(file, height, width)
    if bits != 8:
        raise Undecodable(file, f"it is a JPEG of {bits} bits per value, and only those of 8 can be read")
    if data[max(at, len(data) - 2) :] != _END and bytes(data).rfind(_END, at) < 0:
        raise cut_off(file)
    return _Header(height, width, components, orientation or 1, at, gaps)


def _decode(file: Encoded, header: _Header, reduction: int) -> Array | None:
    """RGB pixels as stored, each standing for `reduction` (1, 2, 4 or 8) squared. None if Pillow must try."""
    try:
        pixels: Array = require("simplejpeg", extra="images").decode_jpeg(
            _without(file.data, header.gaps),
            "CMYK" if header.components == 4 else "RGB",
            min_height=-(-header.height // reduction) if reduction > 1 else 0,
            min_width=-(-header.width // reduction) if reduction > 1 else 0,
            min_factor=reduction,
        )
    except ValueError as error:
        if _UNUSUAL.search(str(error)) or _only_padded(bytes(file.data), header, str(error)):
            return None
        raise_machine_fault(error, file.place)
        raise Undecodable(file, f"its JPEG data is damaged ({error})") from None
    # Pillow knows which programs store their inks inverted.
    return None if header.components == 4 else pixels


def _without(data: bytes, gaps: list[slice]) -> bytes:
    if not gaps:
        return data
    starts, ends = [0, *(gap.stop for gap in gaps)], [*(gap.start for gap in gaps), len(data)]
    return b"".join(data[start:end] for start, end in zip(starts, ends, strict=True))


def _only_padded(data: bytes, header: _Header, complaint: str) -> bool:
    """Bytes left over after the last pixel mean that the decoder lost its way, unless they are zeros."""
    match = _PADDED.search(complaint)
    end = data.find(_END, header.scan)
    return match is not None and not any(data[end - int(match[1]) : end])
