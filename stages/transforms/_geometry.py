"""What the transforms that move or blank pixels share. An image's last two axes are its height and width."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._data._columns import Array
from ._transform import RowWise

Pixel: TypeAlias = float | Sequence[float]
#: A number, one per channel, or a dict of either by field.
Fill: TypeAlias = Pixel | Mapping[str, Pixel]


class Geometric(RowWise):
    """A subclass writes `_move`, which is given each field in turn, with the same random numbers."""

    #: Whether it picks places in pixels, which are alike in several fields only if those have one size.
    _picks_places = True
    #: Whether images of all sizes come out at one.
    _fixes_size = False
    #: The fields that hold class numbers, if the user has named them.
    masks: tuple[str, ...] | None = None

    @abstractmethod
    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        """As `_compute`, from and to (samples, planes, height, width)."""

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        moved = self._move(field, as_planes(field, rows), uniform)
        return moved.reshape(rows.shape[:-2] + moved.shape[2:])

    def _at_once(self, arrays: dict[str, Array], uniform: Array) -> dict[str, Array]:
        if len(arrays) > 1 and len({rows.shape[-2:] for rows in arrays.values()}) > 1:
            self._check_sizes({name: as_planes(name, rows).shape[2:] for name, rows in arrays.items()})
        return super()._at_once(arrays, uniform)

    def _check_sizes(self, sizes: dict[str, Any]) -> None:
        if self._picks_places and len(set(sizes.values())) > 1:
            raise ValueError(
                f"the fields differ in height and width, {sizes}, so one crop cannot show the same part of "
                "each. Bring them to one size first."
            )

    def _is_mask(self, field: str, dtype: np.dtype[Any]) -> bool:
        """Whether it holds class numbers, of which a blend would be a third class."""
        if self.masks is not None:
            return field in self.masks
        image = "samples" if "samples" in self.fields else self.fields[0]
        return dtype.kind == "b" or (dtype.kind in "iu" and field != image)


def as_planes(field: str, images: Array) -> Array:
    """A view of contiguous images as (samples, planes, height, width), whatever axes precede the height."""
    shape = images.shape[1:]
    if len(shape) < 2 or 0 in shape:
        raise ValueError(
            f"field {field!r} has samples of shape {shape}, which are not images: those end in a height and "
            "a width, and are not empty. Reshape them first, or choose another field with fields=."
        )
    refuse_channels_last(field, shape)
    return images.reshape(len(images), -1, *shape[-2:])


def as_lines(images: Array) -> Array:
    """A view in which each line of pixels is one item. NumPy copies these several times faster."""
    return images.view(f"V{images.shape[-1] * images.itemsize}")[..., 0]


def is_channels_last(shape: tuple[int, ...]) -> bool:
    """Whether a sample of this shape is evidently (height, width, channels)."""
    return len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4


def refuse_channels_last(field: str, shape: tuple[int, ...]) -> None:
    if is_channels_last(shape):
        raise ValueError(
            f"field {field!r} has samples of shape {shape}, which looks like (height, width, channels), so "
            "the wrong axes would be transformed. Put channels first with an earlier transform: "
            f"lambda batch: {{**batch, {field!r}: batch[{field!r}].transpose(0, 3, 1, 2)}}"
        )


def check_fill(fill: Fill, fields: tuple[str, ...], name: str = "fill") -> Fill:
    """`fill` as plain numbers and lists. `name` is the argument that it came in."""
    if isinstance(fill, Mapping) and not set(fill) <= set(fields):
        raise ValueError(
            f"{name} names {list(fill)}, but only {list(fields)} are transformed. List all in fields=."
        )
    for field in fields:
        values = _fill_of(fill, field)
        if values.ndim > 1 or values.dtype.kind not in "biuf":
            raise ValueError(f"{name}={fill!r} is no pixel value. Give a number, or one per channel.")
    plain: Fill = dict(fill) if isinstance(fill, Mapping) else np.asarray(fill).tolist()
    return plain


def fit_fill(fill: Fill, field: str, planes: Array, name: str = "fill") -> Array:
    """The fill of `field` in the images' type, shaped to broadcast over their planes."""
    values = _fill_of(fill, field)
    remedy = f"Give this field a value of its own: {name}={{{field!r}: ...}}."
    if values.size not in (1, planes.shape[1]):
        raise ValueError(
            f"{name} has {values.size} values, but field {field!r} has {planes.shape[1]} channel(s). {remedy}"
        )
    with np.errstate(invalid="ignore"):
        typed = values.astype(planes.dtype)
    if planes.dtype.kind in "biu" and (typed != values).any():
        raise ValueError(
            f"{name}={values.tolist()} cannot be held by field {field!r}, which is {planes.dtype}. {remedy}"
        )
    return typed.reshape(-1, 1, 1)


def _fill_of(fill: Fill, field: str) -> Array:
    return np.asarray(fill.get(field, 0) if isinstance(fill, Mapping) else fill)
