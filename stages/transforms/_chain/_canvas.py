"""One image on its way through geometric transforms, decoded only when its pixels are needed."""

import math

import numpy as np

from ..._data._columns import Array
from ..._data._extras import require
from ..._data._images import EncodedImage, OpenJpeg, Pixels
from .._planes import as_planes
from .._resample import Filter, Size, resample
from .._window import Window

#: A JPEG is decoded smaller only while this many pixels remain, along each axis, for each one wanted.
#: Its own scaling is a coarser filter than ours, and with 2 a finely patterned photograph was 3 levels off.
_OVERSAMPLING = 3


class Canvas:
    """Crops only narrow a window on a JPEG that is not yet decoded. No method changes the given row."""

    def __init__(self, field: str, row: EncodedImage | Array) -> None:
        self._content: OpenJpeg | Array
        self.size: Size
        self._leading: tuple[int, ...]
        if isinstance(row, EncodedImage):
            self._leading, self.dtype = (3,), np.dtype(np.uint8)
            if isinstance(opened := row.open(), OpenJpeg):
                self._content, self.size = opened, opened.size
            else:
                self.replace(_planes(opened))
        else:
            self._leading, self.dtype = row.shape[:-2], row.dtype
            self.replace(as_planes(field, row[None]))
        self._corner = (0, 0)

    def replace(self, planes: Array) -> None:
        self._content, self.size = planes, (planes.shape[2], planes.shape[3])

    def planes(self) -> Array:
        """The pixels as (1, planes, height, width), perhaps strided or read-only."""
        if isinstance(self._content, OpenJpeg):
            whole = _planes(self._content.pixels().values)
            self._content = Window(*self._corner, *self.size, self.size).cut(whole)
        return self._content

    def sample(self) -> Array:
        """The pixels with the axes that the row came with."""
        return self.planes().reshape(*self._leading, *self.size)

    def show(self, window: Window, how: Filter) -> None:
        """Keep only `window`, at its size."""
        if isinstance(image := self._content, OpenJpeg) and window.lies_within(self.size):
            self._corner = (self._corner[0] + window.top, self._corner[1] + window.left)
            self.size = (window.height, window.width)
            if self.size == window.size:
                return
            window = window._replace(top=0, left=0)
            pixels = image.pixels(_reduction(window, how))
            placed = Window(*self._corner, *self.size, window.size)
            if pixels.reduction > 1:
                self.replace(_resample_reduced(pixels, placed, how))
                return
            self._content = placed.cut(_planes(pixels.values))
        self.replace(resample(window.cut(self.planes()), window.size, how))


def _planes(pixels: Array) -> Array:
    return pixels.transpose(2, 0, 1)[None]


def _reduction(window: Window, how: Filter) -> int:
    if how.kernel == "nearest" or not how.antialias:
        return 1
    spare = min(window.height / window.size[0], window.width / window.size[1]) / _OVERSAMPLING
    return next((reduction for reduction in (8, 4, 2) if reduction <= spare), 1)


def _resample_reduced(pixels: Pixels, window: Window, how: Filter) -> Array:
    """The window's edges may fall inside the larger pixels. Rounding them would shift the picture."""
    y, x = window.top + pixels.margin[0], window.left + pixels.margin[1]
    top, left, bottom, right = (
        edge / pixels.reduction for edge in (y, x, y + window.height, x + window.width)
    )
    hull = pixels.values[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
    if hull.shape[:2] == (bottom - top, right - left):
        return resample(_planes(hull), window.size, how)
    pillow = require("PIL.Image", extra="images")
    box = (left % 1, top % 1, right - int(left), bottom - int(top))
    picture = pillow.fromarray(hull).resize(window.size[::-1], pillow.Resampling[how.kernel.upper()], box)
    return _planes(np.asarray(picture))
