"""Cutting a rectangle out of each image, and adding a border to it."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from .._data._columns import Array
from ._arguments import Fields, crop_size, interval, pixel_counts, positive_interval
from ._geometry import Fill, Geometric, as_lines
from ._resample import Size
from ._resize import Window, Windowed

PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]

#: Rectangles that `RandomResizedCrop` draws for each sample, as in torchvision.
_TRIES = 10


class _Padding(Geometric):
    def __init__(
        self,
        padding: int | Sequence[int],
        fill: Fill = 0,
        padding_mode: PaddingMode = "constant",
        *,
        fields: Fields | None = None,
    ) -> None:
        self.padding = pixel_counts("padding", padding, count=4, least=0)
        if padding_mode not in get_args(PaddingMode):
            raise ValueError(f"padding_mode={padding_mode!r} is unknown. Use one of {get_args(PaddingMode)}.")
        self.padding_mode = padding_mode
        super().__init__(fields=fields)
        self._set_fill(fill)

    def _add_border(self, field: str, planes: Array, left: int, top: int, right: int, bottom: int) -> Array:
        if not (left or top or right or bottom):
            return planes
        if self.padding_mode != "constant":
            return np.pad(planes, ((0, 0), (0, 0), (top, bottom), (left, right)), self.padding_mode)
        count, channels, height, width = planes.shape
        padded = np.zeros((count, channels, top + height + bottom, left + width + right), planes.dtype)
        if self.fill != 0:
            padded[...] = self._fill_for(field, planes)
        as_lines(padded[:, :, top : top + height, left : left + width])[...] = as_lines(planes)
        return padded


class Pad(_Padding):
    """Add a border to each image.

    Args:
        padding: Pixels on all sides, or (left and right, top and bottom), or (left, top, right, bottom).
        fill: The value of constant padding: a number, one per channel, or a dict of either by field.
        padding_mode: "constant", "edge", "reflect" or "symmetric", as in `numpy.pad`.
    """

    _picks_places = False

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        return self._add_border(field, planes, *self.padding)


class RandomCrop(_Padding):
    """Pad each image, then cut out `size` pixels at a random place, the same in all `fields`.

    Args:
        size: One side of a square, (height, width), or a volume's (depth, height, width).
        pad_if_needed: Pad an image that is still too small, on both sides, by what it lacks.
        padding: As for `Pad`, like `fill` and `padding_mode`. One number pads a volume's depth too.
    """

    _fixes_size = True

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = 0,
        pad_if_needed: bool = False,
        fill: Fill = 0,
        padding_mode: PaddingMode = "constant",
        *,
        fields: Fields | None = None,
    ) -> None:
        self.size = crop_size(size)
        self._draws = self._axes = len(self.size)
        self.pad_if_needed = pad_if_needed
        super().__init__(0 if padding is None else padding, fill, padding_mode, fields=fields)
        self._depth_padding = self.padding[0] if np.size(np.asarray(padding)) == 1 else 0

    def _room(self, size: tuple[int, ...]) -> tuple[tuple[int, int, int, int], Size]:
        """The border around an image of that size, and the rows and columns that the crop then spares."""
        left, top, right, bottom = self.padding
        rows, columns = size[0] + top + bottom - self.size[0], size[1] + left + right - self.size[1]
        down, across = (max(-rows, 0), max(-columns, 0)) if self.pad_if_needed else (0, 0)
        border = (left + across, top + down, right + across, bottom + down)
        return border, (rows + 2 * down, columns + 2 * across)

    def _window(self, size: Size, uniform: list[float]) -> Window:
        """The crop in the image's own pixels. It reaches past them where it has some of the border."""
        (left, top, *_), (rows, columns) = self._room(size)
        height, width = self.size
        corner = int(uniform[0] * (rows + 1)) - top, int(uniform[1] * (columns + 1)) - left
        return Window(*corner, height, width, (height, width))

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        planes = self._add_border(field, planes, *self.padding)
        return self._cut(field, planes, self.size[-2], self.size[-1], uniform)

    def _move_in_depth(self, field: str, slabs: Array, uniform: Array) -> Array:
        slabs = self._add_border(field, slabs, 0, self._depth_padding, 0, self._depth_padding)
        if slabs.shape[2] < self.size[0] and not self.pad_if_needed:
            raise self._too_small(field, f"depth is {slabs.shape[2]}")
        return self._cut(field, slabs, self.size[0], slabs.shape[3], uniform[::-1])

    def _too_small(self, field: str, extent: str) -> ValueError:
        return ValueError(
            f"a crop of {self.size} does not fit in field {field!r}, whose {extent} after padding. "
            "Use a smaller size, more padding or pad_if_needed=True."
        )

    def _cut(self, field: str, planes: Array, height: int, width: int, uniform: Array) -> Array:
        if self.pad_if_needed:
            down, across = max(height - planes.shape[2], 0), max(width - planes.shape[3], 0)
            planes = self._add_border(field, planes, across, down, across, down)
        if height > planes.shape[2] or width > planes.shape[3]:
            raise self._too_small(field, f"height and width are {planes.shape[2:]}")
        windows = _windows(planes, height, width)
        top = (uniform[0] * windows.shape[1]).astype(np.intp)
        left = (uniform[1] * windows.shape[2]).astype(np.intp)
        crops = np.ascontiguousarray(windows[np.arange(len(planes)), top, left])
        return crops.view(planes.dtype).reshape(*planes.shape[:2], height, width)


def _windows(planes: Array, height: int, width: int) -> Array:
    """A view of every possible crop, as (samples, top, left, planes, lines), each line being one item."""
    count, channels, full_height, full_width = planes.shape
    sample, plane, line, pixel = planes.strides
    shape = (count, full_height - height + 1, full_width - width + 1, channels, height)
    # Unlike `sliding_window_view`, the constructor runs no Python. It checks the bounds too.
    return np.ndarray(
        shape, f"V{width * planes.itemsize}", planes.data, 0, (sample, line, pixel, plane, line)
    )


class CenterCrop(Windowed):
    """Cut out the middle `size` pixels, given as for `RandomCrop`. Zeros pad a smaller image."""

    def __init__(self, size: int | Sequence[int], *, fields: Fields | None = None) -> None:
        self.size = crop_size(size)
        self._axes = len(self.size)
        super().__init__(fields=fields)

    def _window(self, size: Size, uniform: list[float]) -> Window:
        return _middle(size, *self.size[-2:])

    def _move_in_depth(self, field: str, slabs: Array, uniform: Array) -> Array:
        return _middle(slabs.shape[2:], self.size[0], slabs.shape[3]).cut(slabs)


def _middle(size: tuple[int, ...], height: int, width: int) -> Window:
    return Window(_start(size[0], height), _start(size[1], width), height, width, (height, width))


def _start(length: int, wanted: int) -> int:
    # An odd excess is shared out as in torchvision, so that published accuracies carry over.
    return round((length - wanted) / 2) if wanted <= length else -((wanted - length) // 2)


class RandomResizedCrop(Windowed):
    """Cut out a random rectangle, the same in all `fields`, and scale it to `size`.

    If ten rectangles in a row do not fit, the largest one in the middle that `ratio` allows is taken.

    Args:
        size: One side of a square, or (height, width).
        scale: The range of the rectangle's area, as a fraction of the image's.
        ratio: The range of its width over its height, drawn evenly on a logarithmic scale.
        interpolation: As for `Resize`, like `antialias` and `masks`.
    """

    _draws = 2 + 2 * _TRIES

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
        *,
        fields: Fields | None = None,
        masks: Fields | None = None,
    ) -> None:
        self.size = pixel_counts("size", size, count=2, least=1)
        self.scale = interval("scale", scale, 0)
        self.ratio = positive_interval("ratio", ratio)
        super().__init__(fields=fields)
        self._set_scaling(interpolation, antialias, masks)

    def _window(self, size: Size, uniform: list[float]) -> Window:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        wanted = (self.size[0], self.size[1])
        for at in range(2, self._draws, 2):
            area = size[0] * size[1] * (least + uniform[at] * (most - least))
            ratio = narrowest * (widest / narrowest) ** uniform[at + 1]
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= size[0] and 0 < width <= size[1]:
                top, left = int(uniform[0] * (size[0] - height + 1)), int(uniform[1] * (size[1] - width + 1))
                return Window(top, left, height, width, wanted)
        height = max(1, min(size[0], round(size[1] / narrowest)))
        width = max(1, min(size[1], round(size[0] * widest)))
        return Window((size[0] - height) // 2, (size[1] - width) // 2, height, width, wanted)
