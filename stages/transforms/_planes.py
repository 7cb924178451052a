"""Images as arrays. An image's last two axes are its height and width."""

import sys
from typing import Any

import numpy as np

from .._data._columns import Array, Column, stack


def pictures_to_arrays(column: Column) -> Column:
    """`column` with any PIL images as arrays, channels first, and stacked where they agree in shape."""
    # Pillow is no dependency: whoever made such an image has imported it.
    pillow = sys.modules.get("PIL.Image")
    if not isinstance(column, list) or not (picture := getattr(pillow, "Image", None)):
        return column
    if not any(isinstance(row, picture) for row in column):
        return column
    return stack([_channels_first(row) if isinstance(row, picture) else row for row in column])


def _channels_first(picture: Any) -> Array:
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def refuse_channels_last(field: str, shape: tuple[int, ...]) -> None:
    """Raise if a sample of this shape is evidently (height, width, channels)."""
    if len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4:
        raise ValueError(
            f"field {field!r} has samples of shape {shape}, which looks like (height, width, channels), so "
            "the wrong axes would be transformed. Put channels first with an earlier transform: "
            f"lambda batch: {{**batch, {field!r}: batch[{field!r}].transpose(0, 3, 1, 2)}}"
        )


def check_same_size(sizes: dict[str, Any]) -> None:
    """Raise unless the fields that are to be cropped alike agree in height and width."""
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"the fields differ in height and width, {sizes}, so one crop cannot show the same part of "
            "each. Bring them to one size first."
        )


def require_one_size(arrays: dict[str, Array]) -> None:
    """`check_same_size` for the rows of several fields."""
    if len({rows.shape[-2:] for rows in arrays.values()}) > 1:
        check_same_size({name: as_planes(name, rows).shape[2:] for name, rows in arrays.items()})


def is_mask(field: str, dtype: np.dtype[Any], fields: tuple[str, ...]) -> bool:
    """Whether it holds class numbers, of which a blend would be a third class."""
    image = "samples" if "samples" in fields else fields[0]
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
