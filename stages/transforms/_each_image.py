"""Giving torchvision's steps the images that they would have got from one of its datasets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...pipeline._internal import stop_if_unwanted
from .._data._columns import Array, snapshot, stack
from .._data._encoded import Encoded
from .._data._extras import require
from .._data._global_random import Seeder
from .._data._images import pictures_to_arrays
from .._data._parcel import Parcel
from .._data._random import Draws, Words
from .._data._structures import role_of
from ._functions import has_rows
from ._geometry import is_channels_last
from ._transform import Transform, check_row_count


class Intake(Transform):
    """Goes before torchvision's steps. It puts channels first, and refuses what they would get wrong."""

    def __init__(self, moves: bool, to_image: bool, makes_tensors: bool) -> None:
        super().__init__()
        self._moves, self._to_image, self._makes_tensors = moves, to_image, makes_tensors
        #: Whether built-in transforms stand in for some of the steps.
        self.plain = False

    def _run(self, parcel: Parcel, draws: Draws) -> None:
        if "samples" not in parcel.columns:
            raise ValueError(
                f"torchvision's steps act on the field 'samples', but the batch has {list(parcel.columns)}. "
                "Give the image that name, or make it the first item of a tuple."
            )
        for name, column in parcel.columns.items() if self._moves else ():
            if name != "samples" and has_rows(column) and _is_spatial({name: list(column[:1])}):
                raise ValueError(
                    f"field {name!r} looks like a mask, boxes or a second image, and would stay as it is "
                    "while torchvision's steps move the pixels of 'samples'. Call them on both in your "
                    "dataset, or use the built-in transforms, which move such fields too."
                )
        if isinstance(rows := parcel.columns["samples"], np.ndarray):
            self._check(rows[:1])
            parcel.columns["samples"] = self._channels_first(rows)
        elif others := [row for row in rows if not isinstance(row, Encoded)]:
            self._check(others)
            rows = list(map(self._laid_out, rows))
            if {getattr(row, "shape", None) for row in rows} == {getattr(rows[0], "shape", ())}:
                rows = stack(rows)  # which is faster to transform
            parcel.columns["samples"] = pictures_to_arrays(rows) if self.plain else rows

    def _laid_out(self, row: Any) -> Any:
        if isinstance(row, torch.Tensor):
            return row[None] if self._to_image and row.ndim == 2 else row
        return self._channels_first(row[None])[0] if isinstance(row, np.ndarray) else row

    def _channels_first(self, rows: Array) -> Array:
        if is_channels_last(rows.shape[1:]):
            return np.ascontiguousarray(rows.transpose(0, 3, 1, 2))
        if self._makes_tensors and rows.ndim == 4 and rows.shape[1] not in (1, 3, 4):
            raise ValueError(
                f"the samples are arrays of shape {rows.shape[1:]}, whose channels come last for "
                "torchvision's ToTensor, and first here. Put channels first, and use ToFloat() in its place."
            )
        return rows[:, None] if rows.ndim == 3 else rows

    def _check(self, rows: Array | list[Any]) -> None:
        kinds = {getattr(row, "mode" if _is_picture(row) else "dtype", type(row).__name__) for row in rows}
        # A mask or boxes would be taken for an image.
        classes = {type(row).__name__ for row in rows if type(row).__module__.startswith("torchvision.")}
        kinds |= classes - {"Image", "Video"}
        names = {"uint8" if x in ("L", "RGB") else str(x).removeprefix("torch.") for x in kinds}
        if self.plain and (len(names) > 1 or not names <= {"uint8", "float16", "float32", "float64"}):
            raise TypeError(
                f"the images are of the modes or types {sorted(map(str, kinds))}, and only L and RGB, uint8 "
                "or floats are sure to give torchvision's values. Convert them, or call the steps, in your "
                "dataset."
            )


class EachImage:
    """Calls the steps in `fn` on each image: a PIL one if `pil` and it can be, or else a tensor."""

    def __init__(self, pil: bool, wrap: list[Any]) -> None:
        self.given, self.fn = (pil, wrap), list(wrap)
        #: Whether all are torchvision's own, and keep the image's type.
        self.known = True

    def _run(self, batch: Parcel, draws: Draws, seed: Seeder | None, keys: Words) -> None:
        check_row_count(batch, "samples", rows := batch.columns["samples"])
        results = []
        for row, image in enumerate(rows):
            stop_if_unwanted()
            if seed:
                seed(keys[row:])
            try:
                image = self._object(image)
                for step in self.fn:
                    image = step(image)
            except Exception as error:
                error.add_note(f"in sample {batch.indices[row]}")
                raise
            # A tuple of views is batched by place, as in torch.
            results.append(tuple(image) if isinstance(image, list) else snapshot(image))
        batch.columns["samples"] = pictures_to_arrays(stack(results))

    def _object(self, row: Any) -> Any:
        """A copy, since a step may work in place."""
        if not isinstance(row, np.ndarray):
            return row.copy() if _is_picture(row) else row
        if self.given[0] and row.dtype == np.uint8 and row.shape[:-2] in ((1,), (3,)):
            pixels = row[0] if len(row) == 1 else row.transpose(1, 2, 0)
            return require("PIL.Image", extra="images").fromarray(pixels.copy())
        return torch.from_numpy(row.copy())


def _is_picture(value: Any) -> bool:
    return hasattr(value, "getbands")


def _is_spatial(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any("box" in str(key).lower() or _is_spatial(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return any(map(_is_spatial, value))
    kind: type = type(value)
    return isinstance(value, Encoded) or (role_of(kind) == "array" and getattr(value, "ndim", 2) > 1)
