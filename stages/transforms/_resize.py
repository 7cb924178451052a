"""Cutting a window out of each image and bringing it to a size. `Resize` takes the whole image."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import allocate
from .._data._columns import Array
from .._data._images import MOST_PIXELS
from ._alike import Shape
from ._arguments import Fields, field_names, pixel_counts
from ._geometry import Geometric
from ._resample import Filter, Size, kernel_named, resample

_NEAREST = Filter("nearest", antialias=False)
#: Stands for an image of bytes, whose values do not decide its filter.
UNDECODED = np.empty((1, 0), np.uint8)
#: A JPEG is decoded smaller only while this many pixels remain, along each axis, for each one wanted.
#: Its own scaling is a coarser filter than ours, and with 2 a finely patterned photograph was 3 levels off.
_OVERSAMPLING = 3


class Window(NamedTuple):
    """A rectangle of an image, and the size that it is given. What lies outside the image is zero."""

    top: int
    left: int
    height: int
    width: int
    size: Size

    def lies_within(self, size: Size) -> bool:
        return 0 <= self.top <= size[0] - self.height and 0 <= self.left <= size[1] - self.width

    def cut(self, planes: Array) -> Array:
        """The rectangle of (samples, planes, height, width): a view, unless it needs padding."""
        top, left, height, width, _ = self
        inside = planes[:, :, max(top, 0) : top + height, max(left, 0) : left + width]
        if inside.shape[2:] == (height, width):
            return inside
        padded = np.zeros((*planes.shape[:2], height, width), planes.dtype)
        top, left = max(-top, 0), max(-left, 0)
        padded[:, :, top : top + inside.shape[2], left : left + inside.shape[3]] = inside
        return padded


def reduction_for(window: Window, how: Filter) -> int:
    """By how much a JPEG may be decoded smaller for this window."""
    if how.kernel == "nearest" or not how.antialias:
        return 1
    spare = min(window.height / window.size[0], window.width / window.size[1]) / _OVERSAMPLING
    return next((reduction for reduction in (8, 4, 2) if reduction <= spare), 1)


class Windowed(Geometric):
    """A subclass writes `_window`. That needs only an image's size, so it can be asked before decoding."""

    _fixes_size = True
    interpolation: Any = "nearest"
    antialias = False

    @abstractmethod
    def _window(self, size: Size, uniform: list[float]) -> Window:
        """The window of an image of this height and width, given its `_draws` random numbers."""

    def _set_scaling(self, interpolation: Any, antialias: bool | None, masks: Fields | None) -> None:
        self.interpolation = kernel_named(interpolation)
        self.antialias = antialias is not False
        if masks is not None:
            self.masks = field_names(masks)
            self.fields = tuple(dict.fromkeys(self.fields + self.masks))

    def _filters(self, field: str, planes: Array = UNDECODED) -> list[Filter]:
        usual = Filter(self.interpolation, self.antialias)
        return [_NEAREST if is_mask else usual for is_mask in self._are_masks(field, planes)]

    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        size, filters = (planes.shape[2], planes.shape[3]), self._filters(field, planes)
        if self._draws or len(set(filters)) > 1:
            draws = uniform.T.tolist() if self._draws else [[]] * len(planes)
            windows = [self._window(size, numbers) for numbers in draws]
            places = [slice(row, row + 1) for row in range(len(planes))]
        else:
            windows, places = [self._window(size, [])], [slice(None)]
        result = allocate((*planes.shape[:2], *windows[0].size), planes.dtype)
        for window, place, how in zip(windows, places, filters, strict=False):
            result[place] = resample(window.cut(planes[place]), window.size, how)
        return result


class Resize(Windowed):
    """Scale each image, keeping its type.

    Args:
        size: (height, width), or the length of the shorter side, which keeps the proportions.
            None scales the longer side to `max_size`.
        interpolation: "bilinear", "bicubic" or "nearest".
        max_size: Where `size` is one length, the most that the longer side may become.
        antialias: Whether shrinking averages over all the pixels that it replaces.
        masks: Fields to scale too, by nearest neighbour. Without it, the masks are the fields that
            hold booleans, or only whole numbers and NaN and are not the image: `samples`, or else the first.
    """

    _picks_places, _only_scales = False, True

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
        *,
        fields: Fields | None = None,
        masks: Fields | None = None,
    ) -> None:
        self.size: tuple[int, ...] = ()
        if size is not None:
            self.size = pixel_counts("size", size, count=2, least=1)[: np.size(size)]
        elif max_size is None:
            raise ValueError("size and max_size are both None, so there is no size to scale to. Give one.")
        self._fixes_size = len(self.size) == 2
        self.max_size = None if max_size is None else pixel_counts("max_size", max_size, count=2, least=1)[0]
        super().__init__(fields=fields)
        self._set_scaling(interpolation, antialias, masks)
        if self.max_size and self.size and (self._fixes_size or self.max_size <= self.size[0]):
            raise ValueError(
                f"max_size={max_size!r} limits the longer side when size gives the shorter, so it cannot go "
                f"with size={size!r}. Give one length below max_size as size, or leave max_size out."
            )

    def _window(self, size: Size, uniform: list[float]) -> Window:
        height, width = self.size if self._fixes_size else self._in_proportion(size)
        if height * width > MOST_PIXELS:
            raise ValueError(
                f"an image of height and width {size} would become {(height, width)}, past the limit of "
                f"{MOST_PIXELS:,} pixels. Give a smaller size, or limit the longer side with max_size."
            )
        return Window(0, 0, *size, (height, width))

    def _size_after(self, size: Shape) -> Shape:
        return self._window((size[0], size[1]), []).size

    def _in_proportion(self, size: Size) -> Size:
        short, long = sorted(size)
        if self.size:
            short, long = self.size[0], self.size[0] * long // short
        if self.max_size and (long > self.max_size or not self.size):
            short, long = max(self.max_size * short // long, 1), self.max_size
        return (short, long) if size[0] < size[1] else (long, short)
