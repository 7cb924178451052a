"""A crop at a random place, after padding."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np

from .._columns import Array
from ._images import as_lines, as_planes
from ._transform import Transform

Fill: TypeAlias = float | Sequence[float]
PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]


class RandomCrop(Transform):
    """Pad each image, then cut out `size` pixels at a random place, the same in all `fields`.

    Args:
        size: One side of a square, or (height, width).
        padding: Pixels on all sides, or (left and right, top and bottom), or (left, top, right, bottom).
        pad_if_needed: Pad an image that is still too small, on both sides, by what it lacks.
        fill: The value of constant padding: a number, one per channel, or a dict of either by field.
        padding_mode: "constant", "edge", "reflect" or "symmetric", as in `numpy.pad`.
    """

    _draws = 2

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = 0,
        pad_if_needed: bool = False,
        fill: Fill | Mapping[str, Fill] = 0,
        padding_mode: PaddingMode = "constant",
        *,
        fields: str | Sequence[str] = "samples",
    ) -> None:
        self.size = _pixels("size", size, count=2, least=1)
        self.padding = _pixels("padding", 0 if padding is None else padding, count=4, least=0)
        self.pad_if_needed = pad_if_needed
        self.fill = fill if isinstance(fill, Mapping) else np.asarray(fill).tolist()
        self.padding_mode = padding_mode
        super().__init__(fields)
        if padding_mode not in get_args(PaddingMode):
            raise ValueError(f"padding_mode={padding_mode!r} is unknown. Use one of {get_args(PaddingMode)}.")
        if isinstance(fill, Mapping) and not set(fill) <= set(self.fields):
            raise ValueError(
                f"fill names {list(fill)}, but only {list(self.fields)} are cropped. List all in fields=."
            )
        for field in self.fields:
            values = self._fill_of(field)
            if values.ndim > 1 or values.dtype.kind not in "biuf":
                raise ValueError(f"fill={fill!r} is no pixel value. Give a number, or one per channel.")

    def _fill_of(self, field: str) -> Array:
        return np.asarray(self.fill.get(field, 0) if isinstance(self.fill, Mapping) else self.fill)

    def _check_together(self, arrays: dict[str, Array]) -> None:
        if len({rows.shape[-2:] for rows in arrays.values()}) > 1:
            shapes = {name: as_planes(name, rows).shape[2:] for name, rows in arrays.items()}
            raise ValueError(
                f"the fields differ in height and width, {shapes}, so one crop cannot show the same part of "
                "each. Bring them to one size first."
            )

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        planes = self._pad(field, as_planes(field, rows))
        height, width = self.size
        if height > planes.shape[2] or width > planes.shape[3]:
            raise ValueError(
                f"a crop of {self.size} does not fit in field {field!r}, whose height and width are "
                f"{planes.shape[2:]} after padding. Use a smaller size, more padding or pad_if_needed=True."
            )
        windows = _windows(planes, height, width)
        top = (uniform[0] * windows.shape[1]).astype(np.intp)
        left = (uniform[1] * windows.shape[2]).astype(np.intp)
        crops = np.ascontiguousarray(windows[np.arange(len(rows)), top, left])
        return crops.view(rows.dtype).reshape(*rows.shape[:-2], height, width)

    def _pad(self, field: str, planes: Array) -> Array:
        planes = self._add_border(field, planes, self.padding)
        if self.pad_if_needed:
            down, across = np.maximum(np.subtract(self.size, planes.shape[2:]), 0).tolist()
            planes = self._add_border(field, planes, (across, down, across, down))
        return planes

    def _add_border(self, field: str, planes: Array, border: tuple[int, ...]) -> Array:
        if not any(border):
            return planes
        left, top, right, bottom = border
        if self.padding_mode != "constant":
            return np.pad(planes, ((0, 0), (0, 0), (top, bottom), (left, right)), self.padding_mode)
        count, channels, height, width = planes.shape
        padded = np.zeros((count, channels, top + height + bottom, left + width + right), planes.dtype)
        if self.fill != 0:
            padded[...] = _fit_fill(self._fill_of(field), field, planes)
        as_lines(padded[:, :, top : top + height, left : left + width])[...] = as_lines(planes)
        return padded


def _windows(planes: Array, height: int, width: int) -> Array:
    """A view of every possible crop, as (samples, top, left, planes, lines), each line being one item."""
    count, channels, full_height, full_width = planes.shape
    sample, plane, line, pixel = planes.strides
    shape = (count, full_height - height + 1, full_width - width + 1, channels, height)
    # Unlike `sliding_window_view`, the constructor runs no Python. It checks the bounds too.
    return np.ndarray(
        shape, f"V{width * planes.itemsize}", planes.data, 0, (sample, line, pixel, plane, line)
    )


def _pixels(name: str, value: int | Sequence[int], *, count: int, least: int) -> tuple[int, ...]:
    """`count` numbers of pixels, repeating those given."""
    given = np.atleast_1d(value)
    if given.shape not in ((1,), (2,), (count,)) or given.dtype.kind not in "iu" or given.min() < least:
        lengths = "2" if count == 2 else f"2 or {count}"
        raise ValueError(
            f"{name}={value!r} is not a number of pixels. Give an integer of {least} or more, "
            f"or {lengths} of them."
        )
    return tuple(np.resize(given, count).tolist())


def _fit_fill(fill: Array, field: str, planes: Array) -> Array:
    """`fill` in the images' type, shaped to broadcast over their planes."""
    remedy = f"Give this field a value of its own: fill={{{field!r}: ...}}."
    if fill.size not in (1, planes.shape[1]):
        raise ValueError(
            f"fill has {fill.size} values, but field {field!r} has {planes.shape[1]} channel(s). {remedy}"
        )
    with np.errstate(invalid="ignore"):
        typed = fill.astype(planes.dtype)
    if planes.dtype.kind in "biu" and (typed != fill).any():
        raise ValueError(
            f"fill={fill.tolist()} cannot be held by field {field!r}, which is {planes.dtype}. {remedy}"
        )
    return typed.reshape(-1, 1, 1)
