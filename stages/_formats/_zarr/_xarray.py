"""Where xarray keeps an array's dimensions and its fill value in Zarr."""

import base64
import struct
from typing import Any

from ._nodes import Node


def dimensions_of(node: Node) -> tuple[str, ...]:
    """A name for each axis, which is empty if it has none."""
    names = node.metadata.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS")
    shape = node.metadata.get("shape")
    count = len(shape) if isinstance(shape, list) else 1  # If it is damaged, opening it says so.
    if isinstance(names, list) and len(names) == count:
        return tuple(name if isinstance(name, str) else "" for name in names)
    return ("",) * count


def attributes_of(node: Node, fill_value: Any) -> dict[str, Any]:
    attributes = dict(node.attributes)
    if node.version == 2 and "_ARRAY_DIMENSIONS" in attributes and fill_value is not None:
        attributes["_FillValue"] = fill_value
    elif isinstance(text := attributes.get("_FillValue"), str) and text.endswith("="):
        attributes["_FillValue"] = _from_base64(text)
    return attributes


def _from_base64(text: str) -> float | str:
    """JSON has no NaN, so in v3 a float is written as its eight bytes."""
    try:
        return float(struct.unpack("<d", base64.b64decode(text))[0])
    except (ValueError, struct.error):
        return text
