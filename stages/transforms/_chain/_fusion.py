"""The steps that compute a list of transforms.

They depend only on the list, never on the data, so that every batch gets the same arithmetic.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....pipeline._internal import allocate
from ..._data._arithmetic import Operation
from ..._data._columns import Array
from .._blocks import blocks
from .._elementwise import Elementwise
from .._normalize import Normalize
from .._to_float import ToFloat, full_scale

#: NumPy copies runs shorter than its buffer, such as one channel of a small image, before working on them.
_BUFFER = 256


@dataclass(frozen=True)
class Step:
    """What runs for one or more of a loader's transforms."""

    transform: Any
    #: Their places in the loader's list. A place keys a transform's randomness, so fusing changes no draw.
    places: range


class ToNormalized(Elementwise):
    """`ToFloat` then `Normalize`, with one multiplication in place of two divisions."""

    def __init__(self, to_float: ToFloat, normalize: Normalize) -> None:
        super().__init__(to_float.fields)
        self.to_float = to_float
        self.normalize = normalize

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        white = full_scale(rows)
        if white is None:
            return self.normalize._compute(field, self.to_float._compute(field, rows, uniform), uniform)
        write = self.writer(field, rows, white)
        floats = allocate(rows.shape, np.dtype(np.float32))
        with np.errstate():  # restores this thread's buffer size
            np.setbufsize(_BUFFER)
            for block in blocks(rows):
                write(floats[block], rows[block])
        return floats

    def writer(self, field: str, rows: Array, white: int) -> Callable[[Array, Array], None]:
        """A function that fills its first argument from its second: one or more samples like `rows`."""
        centre, scale = self._centre_and_scale(field, rows, white)

        def write(floats: Array, pixels: Array) -> None:
            floats[...] = pixels
            floats -= centre
            floats *= scale

        return write

    def _operations(self, field: str, rows: Array, *, converted: bool) -> list[Operation] | None:
        if converted:
            return self.normalize._operations(field, rows, converted=True)
        centre, scale = self._centre_and_scale(field, rows, 255)
        return [Operation("sub_", centre), Operation("mul_", scale)]

    def _centre_and_scale(self, field: str, rows: Array, white: int) -> tuple[Array, Array]:
        mean, std = self.normalize._shaped_for(field, rows)
        return (mean * white).astype(np.float32), (1 / (std * white)).astype(np.float32)


def plan(transforms: Sequence[Any]) -> list[Step]:
    steps: list[Step] = []
    for place, transform in enumerate(transforms):
        match steps[-1].transform if steps else None, transform:
            case ToFloat() as first, Normalize() as second if set(first.fields) == set(second.fields):
                steps[-1] = Step(ToNormalized(first, second), range(place - 1, place + 1))
            case _:
                steps.append(Step(transform, range(place, place + 1)))
    return steps
