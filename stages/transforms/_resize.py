"""Scaling whole images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._data._images import MOST_PIXELS
from ._arguments import pixel_counts
from ._resample import Size, kernel_named
from ._window import Window, Windowed


class Resize(Windowed):
    """Scale each image, keeping its type.

    Args:
        size: (height, width), or the length of the shorter side, which keeps the proportions.
            None scales the longer side to `max_size`.
        interpolation: "bilinear", "bicubic" or "nearest".
        max_size: Where `size` is one length, the most that the longer side may become.
        antialias: Whether shrinking averages over all the pixels that it replaces.
        masks: Fields to scale too, by nearest neighbour. Without it, the masks are those of `fields` that
            hold booleans, or that hold integers and are not the image: `samples`, or else the first.
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
        *,
        fields: str | Sequence[str] = "samples",
        masks: str | Sequence[str] | None = None,
    ) -> None:
        self.size: tuple[int, ...] = ()
        if size is not None:
            self.size = pixel_counts("size", size, count=2, least=1)[: np.size(size)]
        elif max_size is None:
            raise ValueError("size and max_size are both None, so there is no size to scale to. Give one.")
        self.interpolation = kernel_named(interpolation)
        self.max_size = None if max_size is None else pixel_counts("max_size", max_size, count=2, least=1)[0]
        self.antialias = antialias is not False
        super().__init__(fields)
        self._set_masks(masks)
        if self.max_size and self.size and (len(self.size) == 2 or self.max_size <= self.size[0]):
            raise ValueError(
                f"max_size={max_size!r} limits the longer side when size gives the shorter, so it cannot go "
                f"with size={size!r}. Give one length below max_size as size, or leave max_size out."
            )

    def _fixes_size(self) -> bool:
        return len(self.size) == 2

    def _check_sizes(self, sizes: dict[str, Any]) -> None:
        """Each field is scaled whole, so their sizes may differ."""

    def _window(self, size: Size, uniform: list[float]) -> Window:
        height, width = self.size if self._fixes_size() else self._in_proportion(size)
        if height * width > MOST_PIXELS:
            raise ValueError(
                f"an image of height and width {size} would become {(height, width)}, past the limit of "
                f"{MOST_PIXELS:,} pixels. Give a smaller size, or limit the longer side with max_size."
            )
        return Window(0, 0, *size, (height, width))

    def _in_proportion(self, size: Size) -> Size:
        short, long = sorted(size)
        if self.size:
            short, long = self.size[0], self.size[0] * long // short
        if self.max_size and (long > self.max_size or not self.size):
            short, long = max(self.max_size * short // long, 1), self.max_size
        return (short, long) if size[0] < size[1] else (long, short)
