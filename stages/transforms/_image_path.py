"""The leading transforms as one pass over each image: choose the crop, decode, scale, write into the batch.

It gives the values of the separate transforms, except that a large JPEG may be decoded at a smaller size.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, cast

import numpy as np

from ...pipeline._internal import allocate
from .._data._columns import Array, Column, stack
from .._data._encoded import Undecodable
from .._data._extras import require
from .._data._images import EncodedImage, OpenJpeg, Pixels
from .._data._parcel import Parcel
from .._data._random import uniforms_of
from ._crops import RandomCrop
from ._elementwise import Arithmetic, Elementwise
from ._flips import RandomHorizontalFlip
from ._geometry import Geometric, as_planes
from ._native import Native
from ._resample import Filter, Size, resample
from ._resize import UNDECODED, Window, Windowed, reduction_for
from ._steps import Step
from ._values import ToFloat, ToNormalized


class ImagePath:
    """Takes over the first `len(steps)` steps of a plan, perhaps none."""

    def __init__(self, plan: Sequence[Step]) -> None:
        def belongs(step: Step) -> bool:
            is_known = isinstance(step.transform, Windowed | RandomCrop | RandomHorizontalFlip)
            return is_known and set(step.transform.fields) == set(plan[0].transform.fields)

        self._geometry = list(takewhile(belongs, plan))
        self._counts = [(step.place, step.transform._draws) for step in self._geometry]
        self._one_size = any(step.transform._fixes_size for step in self._geometry)
        self.fields: tuple[str, ...] = plan[0].transform.fields if self._geometry else ()
        self.steps = list(self._geometry)
        #: For each field that it names, a conversion to floats that comes next.
        self._finish: dict[str, Elementwise] = {}
        following = plan[len(self.steps)].transform if len(self.steps) < len(plan) else None
        if isinstance(following, ToFloat | ToNormalized) and set(following.fields) <= set(self.fields):
            self._finish = dict.fromkeys(following.fields, following)
            self.steps.append(plan[len(self.steps)])
        # Fields that must have one size, which the kernel does not compare, stay with the separate steps.
        geometry, self._native = [step.transform for step in self._geometry], None
        for name in self.fields if len(self.fields) == 1 else ():
            self._native = Native(name, geometry, self._finish.get(name))
        self.shifts = self._native is not None and self._native.shifts

    def takes(self, parcel: Parcel) -> bool:
        """Whether the fields hold images one by one. Stacked arrays are faster to transform all at once."""
        columns = [parcel.columns.get(name) for name in self.fields]
        return any(map(holds_images, columns)) and all(
            holds_images(column) or _holds_numbers(column) for column in columns
        )

    def shift(self, parcel: Parcel, seed: int) -> int:
        """Do the steps in one pass, if the field is a stack of bytes. Returns how many were done."""
        rows = parcel.columns.get(self.fields[0])
        if not (
            isinstance(rows, np.ndarray) and rows.dtype == np.uint8 and 0 < len(rows) == len(parcel.indices)
        ):
            return 0
        assert self._native is not None
        with suppress(TypeError, ValueError):  # which the step at fault then raises
            if (shifted := self._native.shift(rows, self._uniforms(parcel, seed))) is not None:
                parcel.columns[self.fields[0]] = shifted
                return len(self.steps)
        return 0

    def _uniforms(self, parcel: Parcel, seed: int) -> list[Array]:
        return uniforms_of(seed, parcel.epoch, self._counts, parcel.positions)

    def run(self, batch: Parcel, seed: int) -> None:
        """Replace the fields' columns in a one-batch parcel. The old ones are left unchanged."""
        uniforms, count = self._uniforms(batch, seed), len(batch.indices)
        first, rendered = batch.columns[self.fields[0]], cast(Any, [None] * count)
        if self._native and isinstance(first, list):
            rendered = self._native.render(first, uniforms)
        if isinstance(rendered, np.ndarray):
            batch.columns[self.fields[0]] = rendered
            return
        writers = {name: _Writer(name, count, self._finish.get(name), self._one_size) for name in self.fields}
        for row, index in enumerate(batch.indices.tolist()):
            if rendered[row] is not None:
                writers[self.fields[0]].add_finished(rendered[row])
                continue
            sample = {name: batch.columns[name][row] for name in self.fields}
            try:
                canvases = {name: _Canvas(name, value) for name, value in sample.items()}
                for step, uniform in zip(self._geometry, uniforms, strict=True):
                    _apply(step.transform, canvases, uniform[:, row : row + 1])
                for name, canvas in canvases.items():
                    writers[name].add(canvas.sample())
            except Undecodable:
                raise
            except Exception as error:
                files = [repr(value.place) for value in sample.values() if isinstance(value, EncodedImage)]
                error.add_note(f"in sample {index}" + (f" ({', '.join(files)})" if files else ""))
                raise
        batch.columns.update({name: writer.column() for name, writer in writers.items()})


def holds_images(column: object) -> bool:
    """Whether `column` lists images: photographs' files, or arrays of bytes with a channel axis."""
    return isinstance(column, list) and all(
        row.is_photograph
        if isinstance(row, EncodedImage)
        else (type(row) is np.ndarray and row.dtype == np.uint8 and row.ndim == 3)
        for row in column
    )


def _holds_numbers(column: object) -> bool:
    rows = column if isinstance(column, list) else [column]
    return all(isinstance(row, np.ndarray) and row.ndim > 1 and row.dtype.kind in "biufc" for row in rows)


class _Canvas:
    """One image on its way through the steps, decoded only when its pixels are needed.

    Until then, crops only narrow a window on a JPEG. No method changes the given row.
    """

    def __init__(self, field: str, row: EncodedImage | Array) -> None:
        self._content: OpenJpeg | Array
        self.size: Size
        self._leading: tuple[int, ...]
        if isinstance(row, EncodedImage):
            self._leading, self.dtype = (3,), np.dtype(np.uint8)
            if isinstance(opened := row.open(), OpenJpeg):
                self._content, self.size = opened, opened.size
            else:
                self.replace(_planes(opened))
        else:
            self._leading, self.dtype = row.shape[:-2], row.dtype
            self.replace(as_planes(field, row[None]))
        self._corner = (0, 0)

    def replace(self, planes: Array) -> None:
        self._content, self.size = planes, (planes.shape[2], planes.shape[3])

    def planes(self) -> Array:
        """The pixels as (1, planes, height, width), perhaps strided or read-only."""
        if isinstance(self._content, OpenJpeg):
            whole = _planes(self._content.pixels().values)
            self._content = Window(*self._corner, *self.size, self.size).cut(whole)
        return self._content

    def sample(self) -> Array:
        """The pixels with the axes that the row came with."""
        return self.planes().reshape(*self._leading, *self.size)

    def show(self, window: Window, how: Filter) -> None:
        """Keep only `window`, at its size."""
        if isinstance(image := self._content, OpenJpeg) and window.lies_within(self.size):
            self._corner = (self._corner[0] + window.top, self._corner[1] + window.left)
            self.size = (window.height, window.width)
            if self.size == window.size:
                return
            window = window._replace(top=0, left=0)
            pixels = image.pixels(reduction_for(window, how))
            placed = Window(*self._corner, *self.size, window.size)
            if pixels.reduction > 1:
                self.replace(_resample_reduced(pixels, placed, how))
                return
            self._content = placed.cut(_planes(pixels.values))
        self.replace(resample(window.cut(self.planes()), window.size, how))


def _apply(transform: Geometric, canvases: dict[str, _Canvas], uniform: Array) -> None:
    if len(canvases) > 1:
        transform._check_sizes({name: canvas.size for name, canvas in canvases.items()})
    for name, canvas in canvases.items():
        if isinstance(transform, Windowed):
            window = transform._window(canvas.size, uniform[:, 0].tolist())
            planes = UNDECODED if canvas.dtype == np.uint8 else canvas.planes()
            canvas.show(window, transform._filters(name, planes)[0])
        elif not isinstance(transform, RandomHorizontalFlip):
            canvas.replace(transform._move(name, canvas.planes().copy(), uniform))
        elif uniform[0, 0] < transform.p:
            canvas.replace(canvas.planes()[..., ::-1])


def _planes(pixels: Array) -> Array:
    return pixels.transpose(2, 0, 1)[None]


def _resample_reduced(pixels: Pixels, window: Window, how: Filter) -> Array:
    """The window's edges may fall inside the larger pixels. Rounding them would shift the picture."""
    y, x = window.top + pixels.margin[0], window.left + pixels.margin[1]
    top, left, bottom, right = (
        edge / pixels.reduction for edge in (y, x, y + window.height, x + window.width)
    )
    hull = pixels.values[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
    if hull.shape[:2] == (bottom - top, right - left):
        return resample(_planes(hull), window.size, how)
    pillow = require("PIL.Image", extra="images")
    box = (left % 1, top % 1, right - int(left), bottom - int(top))
    picture = pillow.fromarray(hull).resize(window.size[::-1], pillow.Resampling[how.kernel.upper()], box)
    return _planes(np.asarray(picture))


class _Writer:
    """Gathers one field's samples: straight into the batch's array, where they are to have one shape."""

    def __init__(self, field: str, count: int, finish: Elementwise | None, one_size: bool) -> None:
        self._field, self._count, self._finish, self._one_size = field, count, finish, one_size
        self._rows: list[Array] = []
        self._batch: Array | None = None
        self._arithmetic = Arithmetic(np.dtype(np.uint8), [])

    def add(self, sample: Array) -> None:
        is_bytes = sample.dtype == np.uint8
        if is_bytes and self._one_size and not self._rows:
            if self._finish:
                self._arithmetic = self._finish._arithmetic(self._field, sample.dtype, sample.shape)
            self._batch = allocate((self._count, *sample.shape), self._arithmetic.dtype)
        if is_bytes and self._batch is not None and sample.shape == self._batch.shape[1:]:
            self._rows.append(self._batch[len(self._rows)])
            self._arithmetic.write(self._rows[-1], sample)
            return
        self._batch, rows = None, sample[None].copy()
        if self._finish:
            rows = self._finish._compute(self._field, rows, np.empty((0, 1)))
        self._rows.append(rows[0])

    def add_finished(self, row: Array) -> None:
        self._batch = None
        self._rows.append(row)

    def column(self) -> Column:
        return stack(self._rows) if self._batch is None else self._batch
