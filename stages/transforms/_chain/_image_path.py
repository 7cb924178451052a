"""The leading transforms as one pass over each image: choose the crop, decode, scale, write into the batch.

It gives the values of the separate transforms, except that a large JPEG may be decoded at a smaller size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....pipeline._internal import allocate
from ..._data._columns import Array, Column, stack
from ..._data._encoded import Undecodable
from ..._data._images import EncodedImage
from ..._data._parcel import Parcel
from ..._data._random import Draws
from .._random_crop import RandomCrop
from .._random_horizontal_flip import RandomHorizontalFlip
from .._to_float import ToFloat
from .._transform import Transform
from .._window import Windowed
from ._canvas import Canvas
from ._fusion import Step, ToNormalized


class ImagePath:
    """Takes over the first `len(steps)` steps of a plan, perhaps none."""

    def __init__(self, plan: Sequence[Step]) -> None:
        self._geometry: list[Step] = []
        self.fields: tuple[str, ...] = ()
        for step in plan:
            if not isinstance(step.transform, Windowed | RandomCrop | RandomHorizontalFlip):
                break
            self.fields = self.fields or step.transform.fields
            if set(step.transform.fields) != set(self.fields):
                break
            self._geometry.append(step)
        self.steps = list(self._geometry)
        self._finish: Transform | None = None
        following = plan[len(self.steps)].transform if len(self.steps) < len(plan) else None
        if isinstance(following, ToFloat | ToNormalized) and set(following.fields) <= set(self.fields):
            self._finish = following
            self.steps.append(plan[len(self.steps)])
        self._one_size = any(_fixes_size(step.transform) for step in self._geometry)

    def takes(self, parcel: Parcel) -> bool:
        """Whether the fields hold images one by one. Stacked arrays are faster to transform all at once."""
        columns = [parcel.columns.get(name) for name in self.fields]
        return any(map(holds_images, columns)) and all(
            holds_images(column) or _holds_numbers(column) for column in columns
        )

    def run(self, batch: Parcel, seed: int) -> None:
        """Replace the fields' columns in a one-batch parcel. The old ones are left unchanged."""
        uniforms = [
            Draws(seed, batch.epoch, step.places[0], batch.positions).uniform(step.transform._draws)
            for step in self._geometry
        ]
        writers = {
            name: _Writer(name, len(batch.indices), self._finish, self._one_size) for name in self.fields
        }
        for row, index in enumerate(batch.indices.tolist()):
            sample = {name: batch.columns[name][row] for name in self.fields}
            try:
                canvases = {name: Canvas(name, value) for name, value in sample.items()}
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
    """Whether `column` lists images: files, or arrays of bytes with a channel axis."""
    return isinstance(column, list) and all(
        isinstance(row, EncodedImage) or (type(row) is np.ndarray and row.dtype == np.uint8 and row.ndim == 3)
        for row in column
    )


def _holds_numbers(column: object) -> bool:
    rows = column if isinstance(column, list) else [column]
    return all(isinstance(row, np.ndarray) and row.ndim > 1 and row.dtype.kind in "biufc" for row in rows)


def _fixes_size(transform: Transform) -> bool:
    return transform._fixes_size() if isinstance(transform, Windowed) else isinstance(transform, RandomCrop)


def _apply(transform: Transform, canvases: dict[str, Canvas], uniform: Array) -> None:
    if isinstance(transform, Windowed):
        transform._check_sizes({name: canvas.size for name, canvas in canvases.items()})
        for name, canvas in canvases.items():
            window = transform._window(canvas.size, uniform[:, 0].tolist())
            canvas.show(window, transform._filter(name, canvas.dtype))
    elif isinstance(transform, RandomHorizontalFlip):
        if uniform[0, 0] < transform.p:
            for canvas in canvases.values():
                canvas.replace(canvas.planes()[..., ::-1])
    else:
        planes = {name: canvas.planes().copy() for name, canvas in canvases.items()}
        for name, result in transform._at_once(planes, uniform).items():
            canvases[name].replace(result)


class _Writer:
    """Gathers one field's samples: straight into the batch's array, where they are to have one shape."""

    def __init__(self, field: str, count: int, finish: Transform | None, one_size: bool) -> None:
        self._field, self._count, self._one_size = field, count, one_size
        self._finish = finish if finish and field in finish.fields else None
        self._rows: list[Array] = []
        self._batch: Array | None = None
        self._kind: tuple[Any, ...] = ()
        self._write: Callable[[Array, Array], None] = np.copyto

    def add(self, sample: Array) -> None:
        if self._one_size and not self._rows and sample.dtype == np.uint8:
            self._start(sample)
        if self._batch is not None and (sample.shape, sample.dtype) == self._kind:
            self._rows.append(self._batch[len(self._rows)])
            self._write(self._rows[-1], sample)
            return
        self._batch, rows = None, sample[None].copy()
        if self._finish:
            rows = self._finish._compute(self._field, rows, np.empty((0, 1)))
        self._rows.append(rows[0])

    def _start(self, sample: Array) -> None:
        self._kind = (sample.shape, sample.dtype)
        self._batch = allocate((self._count, *sample.shape), np.dtype("f4" if self._finish else "u1"))
        if isinstance(self._finish, ToNormalized):
            self._write = self._finish.writer(self._field, sample[None], 255)
        elif self._finish:
            self._write = _write_fraction

    def column(self) -> Column:
        return stack(self._rows) if self._batch is None else self._batch


def _write_fraction(floats: Array, pixels: Array) -> None:
    floats[...] = pixels
    floats /= np.float32(255)
