"""TIFF through tifffile, with every band and page."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._columns import Array, native
from .._encoded import Encoded, Undecodable
from .._extras import require
from .._machine import raise_machine_fault
from ._headers import Contents, check_size, cut_off, directory_is_whole, upright

_MOST_BYTES = 2**31
_ORIENTATION = 274
#: The bands that make a colour, by the file's photometric interpretation: grey, RGB, palette, CMYK, YCbCr.
_COLOUR_BANDS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3}
_AS_SHOWN, _CMYK = (1, 2), 5
_ALPHA = (1, 2)


class OpenTiff:
    """A TIFF of which only the directories have been read."""

    def __init__(self, file: Encoded) -> None:
        self._file = file
        tifffile = require("tifffile", extra="images", needed_by=file.place)
        require("imagecodecs", extra="images", needed_by=file.place)
        if not directory_is_whole(file.data):
            raise cut_off(file)
        with self._reporting():
            # An OME-TIFF may name other files, which would be looked for in the working folder.
            self._series = self._whole_series(tifffile.TiffFile(io.BytesIO(file.data), _multifile=False))
            first, page = self._series[0], self._series[0].keyframe
            check_size(file, page.imagelength, page.imagewidth)
            if (size := first.nbytes * len(self._series)) > _MOST_BYTES:
                raise Undecodable(file, f"it unpacks to {size:,} bytes, past the limit of {_MOST_BYTES:,}")
            last = [first.axes.index(axis) for axis in "YX"] if {*"YX"} <= {*first.axes} else []
            self._order = [axis for axis in range(first.ndim) if axis not in last] + last
            lengths = [len(self._series), *(first.shape[axis] for axis in self._order[:-2])]
            self._planes = tuple(length for length in lengths if length != 1) or (1,)
            self._orientation = page.tags.valueof(_ORIENTATION, 1)
            colour, bands = _COLOUR_BANDS.get(page.photometric, 0), page.samplesperpixel
            dtype = "uint8" if first.dtype == bool else first.dtype.name
            is_picture = (
                dtype == "uint8"
                and math.prod(self._planes) == bands
                and bands == colour + any(extra in _ALPHA for extra in page.extrasamples)
            )
            planes = (3,) if is_picture and page.photometric == _CMYK else self._planes
            self.contents = Contents(dtype, planes, is_picture)
            #: Whether its values are the grey or the RGB that a viewer shows.
            self.is_plain = page.photometric in _AS_SHOWN and page.bitspersample == 8 and bands == colour

    def values(self) -> Array:
        """Upright, with the pages and then the bands before the height and width. It may be strided."""
        with self._reporting():
            parts = [each.asarray(maxworkers=1).transpose(self._order) for each in self._series]
            values = native(parts[0] if len(parts) == 1 else np.stack(parts))
            values = values.reshape(*self._planes, *values.shape[-2:]).astype(self.contents.dtype, copy=False)
            turned = upright(np.moveaxis(values, (-2, -1), (0, 1)), self._orientation)
            return np.moveaxis(turned, (0, 1), (-2, -1))

    def _whole_series(self, tiff: Any) -> list[Any]:
        """Those that are not previews. Where pages are missing, tifffile would give fewer, or zeros."""
        file, link = self._file, tiff.pages.next_page_offset
        if not len(tiff.pages) or file.data[link : link + tiff.tiff.offsetsize] != bytes(
            tiff.tiff.offsetsize
        ):
            raise cut_off(file)
        series = [each for each in tiff.series if not (each.keyframe.is_reduced or each.keyframe.is_mask)]
        series = series or tiff.series[:1]
        if len(kinds := dict.fromkeys(f"{each.dtype} of shape {each.shape}" for each in series)) > 1:
            raise Undecodable(
                file,
                f"its pages make no one array ({', '.join(list(kinds)[:3])}; open_data(..., images='rgb') "
                "reads the first alone)",
            )
        for page in (page for each in series for page in each):
            if page is None:
                raise Undecodable(file, "some of its pages are missing, or are in other files")
            if any(
                map(len(file.data).__lt__, map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
            ):
                raise cut_off(file)
        if (
            tiff.is_imagej
            and series[0].kind != "imagej"
            and tiff.imagej_metadata.get("images", 1) > len(tiff.pages)
        ):
            raise cut_off(file)
        return series

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Undecodable:
            raise
        except Exception as error:  # tifffile and its codecs raise many types.
            raise_machine_fault(error, self._file.place)
            reason = f"its TIFF data is damaged, or of a kind that tifffile cannot read ({error})"
            raise Undecodable(self._file, reason) from None
