"""A crop of random area and proportions, scaled to one size."""

import math
from collections.abc import Sequence
from typing import Any

from ._arguments import interval, pixel_counts, positive_interval
from ._resample import Size, kernel_named
from ._window import Window, Windowed

_TRIES = 10


class RandomResizedCrop(Windowed):
    """Cut out a random rectangle, the same in all `fields`, and scale it to `size`.

    If ten rectangles in a row do not fit, the largest one in the middle that `ratio` allows is taken.

    Args:
        size: One side of a square, or (height, width).
        scale: The range of the rectangle's area, as a fraction of the image's.
        ratio: The range of its width over its height, drawn evenly on a logarithmic scale.
        interpolation, antialias, masks: As for `Resize`.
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
        fields: str | Sequence[str] = "samples",
        masks: str | Sequence[str] | None = None,
    ) -> None:
        self.size = pixel_counts("size", size, count=2, least=1)
        self.scale = interval("scale", scale, 0)
        self.ratio = positive_interval("ratio", ratio)
        self.interpolation = kernel_named(interpolation)
        self.antialias = antialias is not False
        super().__init__(fields)
        self._set_masks(masks)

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
