"""The check that a batch's images came out at one size."""

from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np

from .._encoded import Encoded, is_encoded
from .._parcel import Parcel

#: Where the sample with an index is stored, if that is known.
Locate: TypeAlias = Callable[[int], str | None]


def refuse_mixed_sizes(given: Parcel, result: Parcel, images: Collection[str], locate: Locate) -> None:
    """Raise if a field that is in `images`, or was encoded in `given`, does not stack in `result`."""
    for name, column in result.columns.items():
        if not isinstance(column, list) or len(column) != len(result.indices):
            continue
        if name not in images and not is_encoded(given.columns.get(name)):
            continue
        shapes = [row.shape for row in column if isinstance(row, np.ndarray)]
        if len(shapes) < len(column) or len(set(shapes)) < 2:
            continue
        odd = next(row for row, shape in enumerate(shapes) if shape != shapes[0])
        raise ValueError(
            f"{_describe(given, name, 0, locate)} has shape {shapes[0]} and "
            f"{_describe(given, name, odd, locate)} has shape {shapes[odd]} in field {name!r}, so they make "
            "no batch. Bring them to one size with transforms such as [Resize(256), CenterCrop(224)] or "
            "[RandomResizedCrop(224)], or pass a collate_fn that takes images of several sizes."
        )


def _describe(given: Parcel, name: str, row: int, locate: Locate) -> str:
    index = int(given.indices[row])
    value = given.columns[name][row] if name in given.columns else None
    place = value.place if isinstance(value, Encoded) else locate(index)
    if not place:
        return f"sample {index}"
    return f"sample {index} ({place if place.isprintable() else repr(place)})"
