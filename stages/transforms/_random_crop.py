"""A crop at a random place, after padding."""

from collections.abc import Sequence

import numpy as np

from .._data._columns import Array
from ._arguments import pixel_counts
from ._fill import Fill, check_fill
from ._pad import PaddingMode, add_border, check_mode
from ._planes import as_planes, require_one_size
from ._transform import Transform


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
        fill: Fill = 0,
        padding_mode: PaddingMode = "constant",
        *,
        fields: str | Sequence[str] = "samples",
    ) -> None:
        self.size = pixel_counts("size", size, count=2, least=1)
        self.padding = pixel_counts("padding", 0 if padding is None else padding, count=4, least=0)
        self.pad_if_needed = pad_if_needed
        self.padding_mode = check_mode(padding_mode)
        super().__init__(fields)
        self.fill = check_fill(fill, self.fields)

    def _check_together(self, arrays: dict[str, Array]) -> None:
        require_one_size(arrays)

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
        planes = add_border(field, planes, self.padding, self.fill, self.padding_mode)
        if self.pad_if_needed:
            down, across = np.maximum(np.subtract(self.size, planes.shape[2:]), 0).tolist()
            planes = add_border(field, planes, (across, down, across, down), self.fill, self.padding_mode)
        return planes


def _windows(planes: Array, height: int, width: int) -> Array:
    """A view of every possible crop, as (samples, top, left, planes, lines), each line being one item."""
    count, channels, full_height, full_width = planes.shape
    sample, plane, line, pixel = planes.strides
    shape = (count, full_height - height + 1, full_width - width + 1, channels, height)
    # Unlike `sliding_window_view`, the constructor runs no Python. It checks the bounds too.
    return np.ndarray(
        shape, f"V{width * planes.itemsize}", planes.data, 0, (sample, line, pixel, plane, line)
    )
