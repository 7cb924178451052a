"""What the transforms that move or blank pixels share. An image's last two axes are its height and width."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._data._columns import Array
from .._data._parcel import Parcel
from .._data._random import Draws
from ._alike import Shape, fields_alike, other_planes, refuse_rescaled_targets, shapes_in
from ._arguments import Fields
from ._transform import RowWise

Pixel: TypeAlias = float | Sequence[float]
#: A number, one per channel, or a dict of either by field.
Fill: TypeAlias = Pixel | Mapping[str, Pixel]

_ONLY_NAMED = "To move only some fields, name them, as in fields='samples'."


class Geometric(RowWise):
    """A subclass writes `_move`, which is given each field in turn, with the same random numbers."""

    #: Whether it picks places in pixels, which are alike in several fields only if those have one size.
    _picks_places = True
    #: Whether each place stays at its share of the height and the width.
    _only_scales = False
    #: Whether images of all sizes come out at one.
    _fixes_size = False
    #: How many of a sample's last axes it needs. With more than two, the first of them is the depth.
    _axes = 2
    #: The fields that hold class numbers, if the user has named them.
    masks: tuple[str, ...] | None = None
    fill: Fill = 0

    def __init__(self, *, fields: Fields | None = None) -> None:
        super().__init__(fields="samples" if fields is None else fields)
        #: Whether the other fields that have the height and width of `samples` move too.
        self.moves_alike = fields is None

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments()
        return arguments | {"fields": None} if arguments.pop("moves_alike") else arguments

    @abstractmethod
    def _move(self, field: str, planes: Array, uniform: Array) -> Array:
        """As `_compute`, from and to (samples, planes, height, width)."""

    def _move_in_depth(self, field: str, slabs: Array, uniform: Array) -> Array:
        """Goes before `_move` on volumes, from and to (samples, planes, depth, the values of a slice)."""
        return slabs

    def _size_after(self, size: Shape) -> Shape:
        """What becomes of an image's height and width. Only the steps of the image path are asked."""
        return getattr(self, "size", size)

    def _run(self, parcel: Parcel, draws: Draws, fields: Sequence[str] | None = None) -> None:
        if fields is None and self._may_move_others(parcel):
            fields = [*self.fields, *self._others(parcel, shapes_in(parcel.columns.get("samples")))]
        super()._run(parcel, draws, fields)

    def _may_move_others(self, parcel: Parcel) -> bool:
        return self.moves_alike and (isinstance(self.fill, dict) or bool(other_planes(parcel, self.fields)))

    def _others(self, parcel: Parcel, images: Sequence[Shape]) -> list[str]:
        """The fields that move besides `fields`, given the shape of each row of `samples`."""
        others = fields_alike(parcel, self.fields, images, _ONLY_NAMED) if self.moves_alike else []
        if self.moves_alike and not self._only_scales:
            refuse_rescaled_targets(parcel, [*self.fields, *others], images)
        if isinstance(self.fill, dict) and not set(self.fill) <= {*self.fields, *others}:
            raise ValueError(
                f"fill names {list(self.fill)}, but only {[*self.fields, *others]} have the image's height "
                "and width, and are transformed. Correct the name, or list all in fields=."
            )
        return others

    def _set_fill(self, fill: Fill) -> None:
        self.fill = check_fill(
            fill, tuple(fill) if self.moves_alike and isinstance(fill, Mapping) else self.fields
        )

    def _fill_for(self, field: str, planes: Array) -> Array:
        """An image's colour would be a class in its mask, so a field that nothing names gets 0."""
        is_named = field in self.fields or isinstance(self.fill, dict)
        return fit_fill(self.fill if is_named else 0, field, planes)

    def _compute(self, field: str, rows: Array, uniform: Array) -> Array:
        if field in self.fields and self._axes == 2:
            planes = as_planes(field, rows)
        elif rows.size:
            planes = rows.reshape(len(rows), -1, *rows.shape[-2:])
        else:  # the masks of an image without objects
            planes = np.zeros((len(rows), 1, *rows.shape[-2:]), rows.dtype)
        moved = self._move(field, planes, uniform)
        return moved[:, : math.prod(rows.shape[1:-2])].reshape(rows.shape[:-2] + moved.shape[2:])

    def _at_once(self, arrays: dict[str, Array], uniform: Array) -> dict[str, Array]:
        if self._axes > 2:
            arrays = self._in_depth(arrays, uniform)
        elif len(arrays) > 1 and len({rows.shape[-2:] for rows in arrays.values()}) > 1:
            self._check_sizes({name: as_planes(name, rows).shape[2:] for name, rows in arrays.items()})
        return super()._at_once(arrays, uniform)

    def _in_depth(self, arrays: dict[str, Array], uniform: Array) -> dict[str, Array]:
        """A field that has only the volume's height and width, such as a map, is left for `_move`."""
        sizes = {name: rows.shape[1:][-self._axes :] for name, rows in arrays.items()}
        for name in self.fields:
            if len(sizes[name]) < self._axes or not arrays[name].size:
                raise ValueError(
                    f"field {name!r} has samples of shape {arrays[name].shape[1:]}, but this transform needs "
                    f"{self._axes} axes, none empty. Give it volumes, or a size or axis that suits images."
                )
        self._check_sizes({name: sizes[name] for name in self.fields})
        moved = dict(arrays)
        for name, rows in arrays.items():
            if name in self.fields or sizes[name] == sizes[self.fields[0]]:
                before, (depth, *rest) = rows.shape[: -self._axes], sizes[name]
                slabs = np.require(rows, requirements=["C", "W"]).reshape(
                    len(rows), math.prod(before[1:]), depth, math.prod(rest)
                )
                slabs = self._move_in_depth(name, slabs, uniform)
                moved[name] = slabs.reshape(*before, slabs.shape[2], *rest)
        return moved

    def _check_sizes(self, sizes: dict[str, Any]) -> None:
        if self._picks_places and len(set(sizes.values())) > 1:
            axes = "height and width" if self._axes == 2 else "depth, height and width"
            raise ValueError(
                f"the fields differ in {axes}, {sizes}, so one crop cannot show the same part of "
                "each. Bring them to one size first."
            )

    def _are_masks(self, field: str, planes: Array) -> list[bool]:
        """Whether each sample holds class numbers, of which a blend would be a third class."""
        if self.masks is not None and (field in self.fields or not self.masks):
            return [field in self.masks] * len(planes)
        image = "samples" if "samples" in self.fields else self.fields[0]
        may_be = field != image or field == "labels"
        if may_be and planes.dtype.kind == "f":
            return [not (np.floor(sample) < sample).any() for sample in planes]
        return [planes.dtype.kind in ("biu" if may_be else "b")] * len(planes)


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
