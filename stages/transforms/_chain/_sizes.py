"""The check that a batch's images came out at one size."""

import numpy as np

from ..._data._encoded import Encoded, is_encoded
from ..._data._parcel import Parcel


def refuse_mixed_sizes(given: Parcel, result: Parcel) -> None:
    """Raise if a field that was encoded in `given` does not stack in `result`."""
    for name, column in result.columns.items():
        if not (isinstance(column, list) and is_encoded(given.columns.get(name))):
            continue
        shapes = [row.shape for row in column if isinstance(row, np.ndarray)]
        if not len(shapes) == len(column) == len(result.indices) or len(set(shapes)) < 2:
            continue
        odd = next(row for row, shape in enumerate(shapes) if shape != shapes[0])
        raise ValueError(
            f"{_describe(given, name, 0)} has shape {shapes[0]} and "
            f"{_describe(given, name, odd)} has shape {shapes[odd]} in field {name!r}, so they make "
            "no batch. Bring them to one size with transforms such as [Resize(256), CenterCrop(224)] or "
            "[RandomResizedCrop(224)], or pass a collate_fn that takes images of several sizes."
        )


def _describe(given: Parcel, name: str, row: int) -> str:
    sample, value = f"sample {given.indices[row]}", given.columns[name][row]
    if not isinstance(value, Encoded):
        return sample
    return f"{sample} ({value.place if value.place.isprintable() else repr(value.place)})"
