"""Finding the fields that have an image's height and width, such as its mask, and so must move with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, TypeAlias

import numpy as np

from .._data._grids import LEAST_SIDE
from .._data._parcel import Parcel
from .._data._structures import attributes_of

Shape: TypeAlias = tuple[int, ...]

_FLAT = {str, bytes, int, float, type(None)}


def other_planes(parcel: Parcel, named: Collection[str]) -> list[str]:
    """The fields, besides those `named`, whose samples may have two axes. Most batches have none."""
    return [name for name, column in parcel.columns.items() if name not in named and _may_be_planes(column)]


def _may_be_planes(column: object) -> bool:
    if isinstance(column, list):
        return not _FLAT.issuperset(map(type, column))
    return isinstance(column, np.ndarray) and column.ndim > 2 and column.dtype.kind in "biufc"


def shapes_in(column: Any) -> list[Shape]:
    """Each row's shape, which is empty for what is no array."""
    if isinstance(column, list):
        return list(map(_shape_of, column))
    return [column.shape[1:]] * len(column) if getattr(column, "ndim", 0) else []


def _shape_of(row: Any) -> Shape:
    return (row.height, row.width) if hasattr(row, "getbands") else tuple(getattr(row, "shape", ()))


def fields_alike(parcel: Parcel, named: Collection[str], images: Sequence[Shape], remedy: str) -> list[str]:
    """The other fields whose samples end in the height and width of the `images`, which has each row's shape.

    Raises for a field that has them in a way that cannot be moved. `remedy` says how to leave it out.
    """
    sizes, found = [shape[-2:] for shape in images], []
    if not sizes or min(map(len, sizes)) < 2:
        return []
    for name in other_planes(parcel, named):
        if len(shapes := shapes_in(column := parcel.columns[name])) != len(sizes):
            continue  # It describes the whole batch.
        alike = [shape[-2:] == size for shape, size in zip(shapes, sizes, strict=True)]
        if all(alike):
            found.append(name)
        elif any(alike):
            row = alike.index(False)
            which = f"sample {parcel.indices[row]}" if len(sizes) == len(parcel.indices) else f"row {row}"
            raise ValueError(
                f"field {name!r} has the image's height and width in some samples, but in {which} its shape "
                f"is {shapes[row]} beside an image of {sizes[row]}, so the two cannot stay aligned. "
                f"Correct that sample. {remedy}"
            )
        elif shapes[0][-3:-1] == sizes[0]:
            raise ValueError(
                f"field {name!r} has samples of shape {shapes[0]}, with an axis after the image's height and "
                "width, so it would be left behind. Put channels first with an earlier transform: "
                f"lambda batch: {{**batch, {name!r}: np.moveaxis(batch[{name!r}], -1, 1)}}. {remedy}"
            )
        elif _holds(column[0], sizes[0]):
            raise ValueError(
                f"field {name!r} is a {type(column[0]).__name__} that holds an array of the image's height "
                f"and width, {sizes[0]}, which would be left behind. Make that a field of its own. {remedy}"
            )
    return found


def refuse_rescaled_targets(parcel: Parcel, moved: Collection[str], images: Sequence[Shape]) -> None:
    """A target with the image's proportions is a map of it, but its pixels are not the image's."""
    for name in {"labels", "responses"}.intersection(other_planes(parcel, moved)):
        shapes = shapes_in(parcel.columns[name])
        if shapes and len(shapes) == len(images) and all(map(_is_rescaled, shapes, images)):
            raise ValueError(
                f"field {name!r} has samples of shape {shapes[0]} beside images of {images[0]}, so it would "
                "be left behind when they are cropped, flipped or turned. Bring both to one size first, as "
                f"with Resize(size, fields=['samples', {name!r}]), or list both in the fields= of a flip. "
                "If it is no map of the image, pass fields='samples'."
            )


def _is_rescaled(shape: Shape, image: Shape) -> bool:
    """To within a pixel, also if it lies on its side."""
    if min(len(shape), len(image)) < 2 or min(shape[-2:]) < LEAST_SIDE:
        return False
    (short, long), (its_short, its_long) = sorted(shape[-2:]), sorted(image[-2:])
    return abs(short * its_long - long * its_short) <= max(long, its_long)


def _holds(value: Any, size: Shape) -> bool:
    if is_dataclass(value):
        value = attributes_of(value)
    if isinstance(value, Mapping | list | tuple):
        return any(_holds(part, size) for part in (value.values() if isinstance(value, Mapping) else value))
    return _shape_of(value)[-2:] == size
