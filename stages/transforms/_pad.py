"""A border around each image."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np

from .._data._columns import Array
from ._arguments import pixel_counts
from ._fill import Fill, check_fill, fit_fill
from ._planes import as_lines, as_planes
from ._transform import Transform

PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]


class Pad(Transform):
    """Add a border to each image.

    Args:
        padding: Pixels on all sides, or (left and right, top and bottom), or (left, top, right, bottom).
        fill: The value of constant padding: a number, one per channel, or a dict of either by field.
        padding_mode: "constant", "edge", "reflect" or "symmetric", as in `numpy.pad`.
    """

    def __init__(
        self,
        padding: int | Sequence[int],
        fill: Fill = 0,
        padding_mode: PaddingMode = "constant",
        *,
        fields: str | Sequence[str] = "samples",
    ) -> None:
        self.padding = pixel_counts("padding", padding, count=4, least=0)
        self.padding_mode = check_mode(padding_mode)
        super().__init__(fields)
        self.fill = check_fill(fill, self.fields)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        padded = add_border(field, as_planes(field, rows), self.padding, self.fill, self.padding_mode)
        return padded.reshape(*rows.shape[:-2], *padded.shape[2:])


def check_mode(mode: PaddingMode) -> PaddingMode:
    if mode not in get_args(PaddingMode):
        raise ValueError(f"padding_mode={mode!r} is unknown. Use one of {get_args(PaddingMode)}.")
    return mode


def add_border(field: str, planes: Array, border: tuple[int, ...], fill: Fill, mode: PaddingMode) -> Array:
    """`planes` with (left, top, right, bottom) more pixels."""
    if not any(border):
        return planes
    left, top, right, bottom = border
    if mode != "constant":
        return np.pad(planes, ((0, 0), (0, 0), (top, bottom), (left, right)), mode)
    count, channels, height, width = planes.shape
    padded = np.zeros((count, channels, top + height + bottom, left + width + right), planes.dtype)
    if fill != 0:
        padded[...] = fit_fill(fill, field, planes)
    as_lines(padded[:, :, top : top + height, left : left + width])[...] = as_lines(planes)
    return padded
