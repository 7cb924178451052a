"""The image path's steps as one call of the compiled kernel, where it is built and can do them.

It gives the values that the steps give without it, except where a JPEG is decoded at a smaller size.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import allocate
from .._data._columns import Array
from .._data._images import EncodedImage, OpenJpeg, mirrors, swaps_axes
from ._crops import RandomCrop
from ._elementwise import FLOAT32, Elementwise
from ._flips import RandomHorizontalFlip
from ._geometry import Geometric, as_planes, fit_fill
from ._resample import Filter
from ._resize import Window, Windowed, reduction_for

try:
    from . import _kernel
except ImportError as error:
    _kernel, _why_missing = None, str(error)  # type: ignore[assignment]

_log = logging.getLogger("headrace.loader")

_BYTE = np.dtype(np.uint8)
_MOST_CHANNELS = 4
_NO_TABLES = np.empty(0, FLOAT32)
_UNSCALED = Filter("bilinear", antialias=True)


@cache
def _say_what_is_missing() -> None:
    _log.warning(
        "Images take a slower path, since Headrace's compiled kernel is missing (%s). To get it, install a C "
        "compiler and libjpeg-turbo's headers (Debian: gcc libjpeg-dev), and then Headrace again.",
        _why_missing,
    )


class _Task(NamedTuple):
    row: int
    #: A JPEG file's bytes, or pixels with channels last.
    image: Any
    job: tuple[int, ...]
    #: The result's.
    shape: tuple[int, ...]


class Native:
    """For one field. `uniforms` has each geometric step's draws. A result of None means that it cannot."""

    def __init__(self, field: str, geometry: Sequence[Geometric], finish: Elementwise | None) -> None:
        self._field, self._geometry, self._finish = field, geometry, finish
        self._filters = [x._filters(field)[0] if isinstance(x, Windowed) else None for x in geometry]
        crops = [x for x in geometry if not isinstance(x, RandomHorizontalFlip)]
        #: Whether `shift` can do the steps.
        self.shifts = _kernel is not None and [type(x) for x in crops] in ([], [RandomCrop])
        self._tables: dict[tuple[int, ...], Array | None] = {}

    def render(
        self, rows: list[EncodedImage | Array], uniforms: Sequence[Array]
    ) -> Array | list[Array | None]:
        """The batch of images that are listed one by one, or else each row that it can do.

        Whether it does a row must depend on that row alone.
        """
        if _kernel is None and any(isinstance(row, EncodedImage) for row in rows):
            _say_what_is_missing()
        draws = list(zip(*(uniform.T.tolist() for uniform in uniforms), strict=True))
        by_shape: defaultdict[tuple[int, ...], list[_Task]] = defaultdict(list)
        for at, row in enumerate(rows if _kernel else ()):
            if task := self._task(at, row.open() if isinstance(row, EncodedImage) else row, row, draws[at]):
                by_shape[task.shape].append(task)
        results: list[Array | None] = [None] * len(rows)
        for shape, tasks in by_shape.items():
            if shape[0] > _MOST_CHANNELS or (tables := self._tables_for(shape)) is None:
                continue
            batch = allocate((len(tasks), *shape), FLOAT32 if tables.size else _BYTE)
            done = _kernel.render(
                [x.image for x in tasks], np.array([x.job for x in tasks], np.int64), tables, batch
            )
            if len(tasks) == len(rows) and all(done):
                return batch
            # The other decoders read what is only unusual, and say what is wrong with the rest.
            for task, written, result in zip(tasks, done, batch, strict=True):
                results[task.row] = result if written else None
        return results

    def _task(
        self, at: int, image: OpenJpeg | Array, row: object, draws: Sequence[list[float]]
    ) -> _Task | None:
        with suppress(TypeError, ValueError):  # which the step at fault raises again, naming the sample
            if isinstance(image, OpenJpeg):
                planned = self._plan(image.stored_size, image.orientation, draws, reducible=True)
                return planned and _Task(at, image.data, planned[0], (3, *planned[1]))
            if image is row:
                image = as_planes(self._field, image[None])[0].transpose(1, 2, 0)
            planned = self._plan(image.shape[:2], 1, draws, reducible=False)
            return planned and _Task(at, image, planned[0], (image.shape[2], *planned[1]))
        return None

    def _plan(
        self, stored: tuple[int, ...], orientation: int, draws: Sequence[list[float]], *, reducible: bool
    ) -> tuple[tuple[int, ...], tuple[int, int]] | None:
        """The kernel's job for one image, and the size that results.

        It can do crops and flips, then one scaling, and then crops and flips again.
        """
        swapped, (upside_down, mirrored) = swaps_axes(orientation), mirrors(orientation)
        size = full = (stored[1], stored[0]) if swapped else (stored[0], stored[1])
        top, left, flipped, how = 0, 0, False, _UNSCALED
        source: Window | None = None
        for transform, filter_, uniform in zip(self._geometry, self._filters, draws, strict=True):
            if isinstance(transform, RandomHorizontalFlip):
                flipped ^= uniform[0] < transform.p
                continue
            window = transform._window(size, uniform)  # type: ignore[attr-defined]
            if not window.lies_within(size):
                return None
            top += window.top
            left += size[1] - window.left - window.width if flipped else window.left
            size = window.size
            if size != window[2:4]:
                if source or filter_ is None or filter_.kernel == "nearest" or not filter_.antialias:
                    return None
                if flipped:
                    mirrored, left = not mirrored, full[1] - left - window.width
                source, how = Window(top, left, window.height, window.width, size), filter_
                top, left, flipped = 0, 0, False
        if source is None:
            source, top, left = Window(top, left, *size, size), 0, 0
        reduction = reduction_for(source, how) if reducible else 1
        job = (*stored, swapped, reduction, how.kernel == "bicubic", flipped)
        down = (upside_down, source.top, source.height, source.size[0], top)
        return (*job, *down, mirrored, source.left, source.width, source.size[1], left), size

    def shift(self, rows: Array, uniforms: Sequence[Array]) -> Array | None:
        """The batch of stacked uint8 images."""
        planes, shifts = (
            as_planes(self._field, np.ascontiguousarray(rows)),
            np.zeros((len(rows), 3), np.int64),
        )
        (top, left, flipped), size, fill = shifts.T, planes.shape[2:], np.zeros(planes.shape[1], _BYTE)
        for transform, uniform in zip(self._geometry, uniforms, strict=True):
            if isinstance(transform, RandomHorizontalFlip):
                flipped ^= uniform[0] < transform.p
                continue
            assert isinstance(transform, RandomCrop)
            (before, above, *_), (spare_rows, spare_columns) = transform._room(size)
            if transform.padding_mode != "constant" or min(spare_rows, spare_columns) < 0:
                return None
            top[:] = (uniform[0] * (spare_rows + 1)).astype(np.int64) - above
            left[:] = (uniform[1] * (spare_columns + 1)).astype(np.int64) - before
            if transform is not self._geometry[0]:
                left[:] = np.where(flipped, size[1] - transform.size[1] - left, left)
            if transform.fill != 0:
                fill[:] = fit_fill(transform.fill, self._field, planes).ravel()
            size = transform.size
        shape = (*rows.shape[1:-2], *size)
        if (tables := self._tables_for(shape)) is None:
            return None
        batch = allocate((*planes.shape[:2], *size), FLOAT32 if tables.size else _BYTE)
        _kernel.shift(planes, shifts, fill, tables, batch)
        return batch.reshape(len(rows), *shape)

    def _tables_for(self, shape: tuple[int, ...]) -> Array | None:
        """What the closing arithmetic makes of each byte. None if that depends on more than the channel."""
        if self._finish is None:
            return _NO_TABLES
        if shape not in (known := self._tables):
            try:
                arithmetic, channels = self._finish._arithmetic(self._field, _BYTE, shape), shape[:-2] or (1,)
            except (TypeError, ValueError):  # which it raises again as a step
                return None
            by_channel = all(
                x.operand.size == 1 or x.operand.shape[-2:] == (1, 1) for x in arithmetic.operations
            )
            tables = np.empty((*channels, 1, 256), FLOAT32)
            if by_channel:
                arithmetic.write(tables, np.arange(256, dtype=_BYTE))
            known = self._tables = {shape: tables if by_channel else None}
        return known[shape]
