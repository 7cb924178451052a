"""How xarray keeps a dataset in a Zarr group."""

import base64
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._data._columns import Array, Indices
from ..._data._variable import Derived, Variable
from .._conventions import unpacked
from ._nodes import Node

#: Attributes that name arrays which describe the data and are not data.
_REFERENCES = ("coordinates", "bounds", "grid_mapping")


def data_arrays(nodes: Sequence[Node]) -> list[Node]:
    """The arrays that are not coordinates, or all of them if there are only coordinates."""
    described: set[str] = set()
    for node in nodes:
        group = node.path[: node.path.rfind("/") + 1] if node.is_array else node.prefix
        references = [node.attributes.get(name) for name in _REFERENCES]
        names = [name.rstrip(":") for text in references if isinstance(text, str) for name in text.split()]
        described.update(f"{group}{name}" for name in names)
        # An array that is named after its only dimension labels that dimension.
        if dimensions_of(node) == [node.path.rpartition("/")[2]]:
            described.add(node.path)
    arrays = [node for node in nodes if node.is_array]
    return [node for node in arrays if node.path not in described] or arrays


def decoded(node: Node, stored: Variable, fill_value: Any) -> Variable:
    """The array with the values that xarray gives, except that times stay the numbers they are stored as."""
    if stored.dtype.kind not in "iuf":
        return stored
    if node.attributes.get("dtype") == "bool":
        return _Booleans(stored)
    attributes = dict(node.attributes)
    if node.version == 2 and "_ARRAY_DIMENSIONS" in attributes and fill_value is not None:
        attributes["_FillValue"] = fill_value
    elif isinstance(text := attributes.get("_FillValue"), str) and text.endswith("="):
        attributes["_FillValue"] = _from_base64(text)
    try:
        return unpacked(stored, attributes)
    except ValueError as error:
        raise ValueError(f"in {node.name}, {error}") from None


def dimensions_of(node: Node) -> list[Any]:
    names = node.metadata.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS")
    return names if isinstance(names, list) else []


def _from_base64(text: str) -> float | str:
    """JSON has no NaN, so in v3 a float is written as its eight bytes."""
    try:
        return float(struct.unpack("<d", base64.b64decode(text))[0])
    except (ValueError, struct.error):
        return text


class _Booleans(Derived):
    """Booleans that were stored as bytes, for netCDF's sake."""

    dtype = np.dtype(bool)

    def take(self, indices: Indices) -> Array:
        return np.asarray(self._stored.take(indices), bool)
