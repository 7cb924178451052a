"""Random rotation, translation, scaling and shear."""

from collections.abc import Sequence
from enum import Enum

import numpy as np

from .._data._columns import Array
from ._arguments import Fields, between, interval, pair, positive_interval, spread
from ._geometry import Fill, Geometric
from ._transform import blocks, put_rounded


class RandomAffine(Geometric):
    """Shear, rotate, scale and move each image within its frame, the same in all `fields`.

    Args:
        degrees: The clockwise angle: (least, most), or a number for that much either way.
        translate: The largest move (across, down), as fractions of the width and height.
        scale: The (least, most) magnification.
        shear: Degrees along x, as for `degrees`; or (least x, most x, least y, most y).
        interpolation: "nearest" or "bilinear". Masks, told as in `Resize`, are never blended.
        fill: The value outside the image: a number, one per channel, or a dict of either by field.
        center: The fixed point (x, y), in pixels from the top left corner. By default, the middle.
    """

    _draws = 6

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: str | Enum = "nearest",
        fill: Fill = 0,
        center: Sequence[float] | None = None,
        *,
        fields: Fields | None = None,
    ) -> None:
        self.degrees = spread("degrees", degrees)
        self.translate = (0.0, 0.0) if translate is None else pair("translate", translate, 0, 1)
        self.scale = (1.0, 1.0) if scale is None else positive_interval("scale", scale)
        self.shear = _shears(0 if shear is None else shear)
        self.interpolation = interpolation.value if isinstance(interpolation, Enum) else interpolation
        self.center = None if center is None else pair("center", center)
        super().__init__(fields=fields)
        self._set_fill(fill)
        if self.interpolation not in ("nearest", "bilinear"):
            raise ValueError(f"interpolation={interpolation!r} is not offered. Use 'nearest' or 'bilinear'.")

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        sources = self._sources(uniform, *planes.shape[2:])
        fill = self._fill_for(field, planes)
        masks = self._are_masks(field, planes) if self.interpolation == "bilinear" else [True] * len(planes)
        rows = (slice(row, row + 1) for row in range(len(planes)))
        for block in rows if len(set(masks)) > 1 else blocks(planes):
            warp = _warp_nearest if masks[block.start] else _warp_bilinear
            warp(planes[block], sources[block], fill)
        return planes

    def _sources(self, uniform: Array, height: int, width: int) -> Array:
        """For each sample, the 2 by 3 matrix that takes a result's pixel (x, y, 1) to where it comes from."""
        angle = np.radians(between(self.degrees, uniform[0]))
        slant_x = np.tan(np.radians(between(self.shear[:2], uniform[1])))
        slant_y = np.tan(np.radians(between(self.shear[2:], uniform[2])))
        cos, sin = np.cos(angle), np.sin(angle)
        # Undo the rotation, then the shear along y, then the one along x, then the scaling.
        x, y = np.array([cos, sin]), np.array([-sin, cos])
        y += slant_y * x
        x += slant_x * y
        linear = np.array([x, y]) / between(self.scale, uniform[3])

        size = np.array([[width], [height]])
        move = np.rint((2 * uniform[4:] - 1) * np.array(self.translate)[:, None] * size)
        # Pixel 0 has its middle half a pixel from the corner.
        centre = (size / 2 if self.center is None else np.array(self.center)[:, None]) - 0.5
        offset = centre - (linear * (centre + move)).sum(axis=1)
        return np.ascontiguousarray(np.concatenate([linear, offset[:, None]], axis=1).transpose(2, 0, 1))


def _shears(shear: float | Sequence[float]) -> tuple[float, float, float, float]:
    if np.shape(shear) == (4,):
        along_x, along_y = np.reshape(shear, (2, 2)).tolist()
        return *interval("shear", along_x, -90, 90), *interval("shear", along_y, -90, 90)
    return *spread("shear", shear, 0, -90, 90), 0, 0


def _warp_nearest(planes: Array, sources: Array, fill: Array) -> None:
    columns, lines = _framed_coordinates(planes, sources, shift=0.5)
    places = _places(columns.astype(np.intp), lines.astype(np.intp))
    planes.swapaxes(0, 1)[...] = _framed(planes, fill).take(places, axis=1)


def _warp_bilinear(planes: Array, sources: Array, fill: Array) -> None:
    precision = np.promote_types(planes.dtype, np.float32)
    x, y = _framed_coordinates(planes, sources, shift=0)
    columns, lines = x.astype(np.intp), y.astype(np.intp)
    across, down = (x - columns).astype(precision), (y - lines).astype(precision)
    framed = _framed(planes, fill).astype(precision, copy=False)
    # A neighbour with no weight is not read: it may be NaN, or beyond the frame.
    step = across != 0

    def along_line(left: Array) -> Array:
        return _between_pixels(framed.take(left, axis=1), framed.take(left + step, axis=1), across)

    above = _places(columns, lines)
    below = above + (down != 0) * (planes.shape[3] + 2)
    put_rounded(planes.swapaxes(0, 1), _between_pixels(along_line(above), along_line(below), down))


def _between_pixels(first: Array, second: Array, share: Array) -> Array:
    second -= first
    second *= share
    second += first
    return second


def _framed(planes: Array, fill: Array) -> Array:
    """One row per channel, holding all the images, each inside a frame of `fill` one pixel wide."""
    count, channels, height, width = planes.shape
    framed = np.empty((channels, count, height + 2, width + 2), planes.dtype)
    framed[...] = fill[:, None]
    framed[:, :, 1:-1, 1:-1] = planes.swapaxes(0, 1)
    return framed.reshape(channels, -1)


def _framed_coordinates(planes: Array, sources: Array, shift: float) -> list[Array]:
    """The x and y in its frame that each pixel comes from. Any place outside the image lands on the frame."""
    height, width = planes.shape[2:]
    coordinates = []
    for (across, down, offset), extent in zip(sources.transpose(1, 2, 0), (width, height), strict=True):
        first_line = across[:, None] * np.arange(width) + (offset[:, None] + 1 + shift)
        coordinate = first_line[:, None, :] + (down[:, None] * np.arange(height))[:, :, None]
        coordinates.append(coordinate.clip(0, extent + 1, out=coordinate))
    return coordinates


def _places(columns: Array, lines: Array) -> Array:
    """Where these pixels of each image are in a row of `_framed`."""
    count, height, width = lines.shape
    places: Array = lines + np.arange(count)[:, None, None] * (height + 2)
    places *= width + 2
    places += columns
    return places
