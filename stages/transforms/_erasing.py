"""Blanking rectangles: of a random size, or squares of a fixed one."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ...pipeline._internal import whole_number
from .._data._columns import Array
from .._data._random import random_words, unit_floats
from ._arguments import Fields, between, field_names, interval, positive_interval, probability
from ._geometry import Fill, Geometric, check_fill, fit_fill

#: Sizes drawn for each sample, as in torchvision. The first that fits is used, if any does.
_TRIES = 10


class RandomErasing(Geometric):
    """With probability `p`, blank one rectangle of each image, the same in all `fields`.

    Args:
        scale: The (least, most) share of the image's area.
        ratio: The (least, most) height over width.
        value: A number, one per channel, a dict of either by field, or "random" for standard normal noise.
    """

    _draws = 4 + 2 * _TRIES

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Fill | Literal["random"] = 0,
        *,
        fields: Fields = "samples",
    ) -> None:
        self.p = probability(p)
        self.scale = interval("scale", scale, 0, 1)
        self.ratio = positive_interval("ratio", ratio)
        super().__init__(fields=field_names(fields))
        is_random = isinstance(value, str) and value == "random"
        self.value = value if is_random else check_fill(value, self.fields, "value")  # type: ignore[arg-type]

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        fill = None if isinstance(self.value, str) else fit_fill(self.value, field, planes, "value")
        if fill is None and planes.dtype.kind != "f":
            raise TypeError(
                f"field {field!r} is {planes.dtype}, which cannot hold the normal noise of value='random'. "
                "Put RandomErasing after ToFloat and Normalize, or give a number."
            )
        for row, top, left, height, width in self._rectangles(uniform, *planes.shape[2:]):
            hole = planes[row, :, top : top + height, left : left + width]
            hole[...] = _noise(uniform[3, row], hole.size).reshape(hole.shape) if fill is None else fill
        return planes

    def _rectangles(self, uniform: Array, height: int, width: int) -> list[list[int]]:
        """The row, top, left, height and width of each hole."""
        areas = height * width * between(self.scale, uniform[4 : 4 + _TRIES])
        ratios = np.exp(between((np.log(self.ratio[0]), np.log(self.ratio[1])), uniform[4 + _TRIES :]))
        sizes = np.rint(np.sqrt([areas * ratios, areas / ratios]))
        fits = (sizes[0] < height) & (sizes[1] < width)
        rows = ((uniform[0] < self.p) & fits.any(axis=0)).nonzero()[0]
        size = sizes[:, fits.argmax(axis=0)[rows], rows]
        corner = uniform[1:3, rows] * (np.array([[height], [width]]) - size + 1)
        rectangles: list[list[int]] = np.vstack([rows, corner, size]).astype(np.intp).T.tolist()
        return rectangles


class Cutout(Geometric):
    """Zero `num_holes` squares of side `length` in each image, the same in all `fields`.

    A square's centre may be any pixel, so part of it may lie outside the image.
    """

    def __init__(self, length: int, num_holes: int = 1, *, fields: Fields = "samples") -> None:
        self.length = whole_number("length", length, 1)
        self.num_holes = whole_number("num_holes", num_holes, 1)
        self._draws = 2 * self.num_holes
        super().__init__(fields=field_names(fields))

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        for down, across in uniform.reshape(self.num_holes, 2, -1):
            lines, columns = self._covered(down, planes.shape[2]), self._covered(across, planes.shape[3])
            square = lines[:, None, :, None] & columns[:, None, None]
            np.copyto(planes, np.zeros((), planes.dtype), where=square)
        return planes

    def _covered(self, uniform: Array, extent: int) -> Array:
        """For each sample, which pixels along one axis are in the square."""
        first = (uniform * extent).astype(np.intp)[:, None] - self.length // 2
        covered: Array = (first <= np.arange(extent)) & (np.arange(extent) < first + self.length)
        return covered


def _noise(draw: float, count: int) -> Array:
    """Standard normal values that depend only on one uniform draw, by the Box-Muller method."""
    radius, turn = unit_floats(random_words(int(draw * 2**53), np.arange(2 * count))).reshape(2, count)
    noise: Array = np.sqrt(-2 * np.log1p(-radius)) * np.cos(np.float32(2 * np.pi) * turn.astype(np.float32))
    return noise
