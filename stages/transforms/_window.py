"""The base class of the transforms that cut a window out of each image and bring it to a size."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import allocate
from .._data._columns import Array
from ._planes import as_planes, check_same_size, is_mask
from ._resample import Filter, Size, resample
from ._transform import Transform

_NEAREST = Filter("nearest", antialias=False)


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


class Windowed(Transform):
    """A subclass writes `_window`. That needs only an image's size, so it can be asked before decoding."""

    interpolation: Any = "nearest"
    antialias = False
    masks: tuple[str, ...] | None = None

    @abstractmethod
    def _window(self, size: Size, uniform: list[float]) -> Window:
        """The window of an image of this height and width, given its `_draws` random numbers."""

    def _fixes_size(self) -> bool:
        """Whether images of all sizes come out at one."""
        return True

    def _set_masks(self, masks: str | Sequence[str] | None) -> None:
        if masks is None:
            return
        self.masks = (masks,) if isinstance(masks, str) else tuple(masks)
        self.fields += tuple(name for name in dict.fromkeys(self.masks) if name not in self.fields)

    def _filter(self, field: str, dtype: np.dtype[Any]) -> Filter:
        masked = is_mask(field, dtype, self.fields) if self.masks is None else field in self.masks
        return _NEAREST if masked else Filter(self.interpolation, self.antialias)

    def _check_together(self, arrays: dict[str, Array]) -> None:
        self._check_sizes({name: as_planes(name, rows).shape[2:] for name, rows in arrays.items()})

    def _check_sizes(self, sizes: dict[str, Any]) -> None:
        check_same_size(sizes)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        planes = as_planes(field, rows)
        size = (planes.shape[2], planes.shape[3])
        how = self._filter(field, rows.dtype)
        if self._draws:
            windows = [self._window(size, numbers) for numbers in uniform.T.tolist()]
            places = [slice(row, row + 1) for row in range(len(rows))]
        else:
            windows, places = [self._window(size, [])], [slice(None)]
        result = allocate((*planes.shape[:2], *windows[0].size), rows.dtype)
        for window, place in zip(windows, places, strict=True):
            result[place] = resample(window.cut(planes[place]), window.size, how)
        return result.reshape(*rows.shape[:-2], *windows[0].size)
