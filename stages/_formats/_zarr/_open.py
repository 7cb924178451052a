"""From a path or a URL to the reader of a Zarr store."""

import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._data._axes import Dimension
from ..._data._named import Fields, NamedReader, wanted_names
from ..._data._reader import Reader, listed
from ..._data._series import Series
from ..._data._variable import Variable
from .._labelled import Labelled, columns_of, data_arrays, decoded, labelled_reader, with_units
from .._unread import refuse_by_attributes
from ._nodes import Node, descendants, node_at
from ._remote import Remote
from ._storage import METADATA, Archive, Folder, Storage
from ._xarray import attributes_of, dimensions_of

#: The version of the attribute `headrace`, in which `headrace convert` describes the fields.
_VERSION = 1


def is_zarr(path: Path, head: bytes) -> bool:
    if head.startswith(b"PK"):
        return Archive.holds_zarr(path)
    return any((path / name).is_file() for name in METADATA)


def open_zarr(
    path: Path,
    fields: Fields | None,
    *,
    strict: bool | None = None,
    dimension: Dimension = None,
    coordinates: bool = True,
) -> Reader:
    return _open(Folder(path) if path.is_dir() else Archive(path), fields, strict, dimension, coordinates)


def open_zarr_url(
    url: str,
    fields: Fields | None,
    *,
    strict: bool | None = None,
    dimension: Dimension = None,
    coordinates: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Reader:
    return _open(Remote(url, storage_options or {}), fields, strict, dimension, coordinates)


def _open(
    storage: Storage, fields: Fields | None, strict: bool | None, dimension: Dimension, coordinates: bool
) -> Reader:
    root = node_at(storage, "")
    if root is None:
        raise FileNotFoundError(
            f"there is no Zarr store at {storage.name()}: it has none of {listed(METADATA)}. Check the "
            "address. Zip files and other formats must be copied to a disk first."
        )
    if not root.is_array and "headrace" in root.attributes and dimension is None:
        # `convert` writes every chunk, so one that is missing was lost.
        return _Converted(root, fields, strict is not False)

    def labelled(node: Node) -> Labelled:
        def attributes_at(path: str) -> Mapping[str, Any] | None:
            found = node if path == node.path else _array_at(root, path)
            return found.attributes if found else None

        attributes = with_units(node.path, dimensions_of(node), attributes_at)
        open_ = partial(_variable, node, attributes, bool(strict), coordinates)
        stored = str(node.metadata.get("dtype") or node.metadata.get("data_type"))
        has_dates, dimensions = bool(re.search("^.M8|datetime64'", stored)), dimensions_of(node)
        single = None if dimensions else cache(partial(_single, node))
        return Labelled(dimensions, attributes, open_, has_dates, single)

    def find(name: str) -> Labelled | None:
        node = _array_at(root, name)
        return labelled(node) if node and node.fault is None else None

    nodes = _nodes(root, fields)
    arrays: dict[str, Labelled] = {}
    for node in filter(lambda node: node.is_array, nodes):
        arrays |= _columns(node, labelled(node))
    data = data_arrays(arrays, {node.prefix: node.attributes for node in nodes if not node.is_array})
    return labelled_reader(
        root.name,
        arrays,
        data,
        fields,
        root.attributes,
        dimension=dimension,
        coordinates=coordinates,
        find=find,
    )


def _variable(node: Node, attributes: Mapping[str, Any], strict: bool, dates: bool, axis: int) -> Variable:
    from ._array import ZarrVariable

    stored = ZarrVariable(node, strict, axis)
    dates = dates and any(dimensions_of(node))
    return decoded(stored, {**attributes, **attributes_of(node, stored.fill_value)}, node.name, dates=dates)


def _single(node: Node) -> Any:
    from ._array import single_value

    return single_value(node)


def _columns(node: Node, array: Labelled) -> dict[str, Labelled]:
    in_v2, in_v3 = node.metadata.get("dtype"), node.metadata.get("data_type")
    if isinstance(in_v2, list) or "struct" in str(in_v3):
        return columns_of(node.path, array, array.open(0).dtype)
    return {node.path or "samples": array}


def _nodes(root: Node, fields: Fields | None) -> list[Node]:
    """Just the named arrays, as a listing may be slow or impossible. If one is absent, all, for the error."""
    if root.is_array:
        return [root]
    names = [] if fields is None else wanted_names(fields)
    found = {name: node for name in names if (node := _array_at(root, name))}
    if names and len(found) == len(names):
        return list(found.values())
    try:
        nodes = [root, *descendants(root)]
    except LookupError as error:
        absent = listed(name for name in names if name not in found)
        message = f"{root.name} has no array named {absent}. Check the names in fields=."
        raise ValueError(message if names else str(error)) from None
    for node in nodes:
        if not node.is_array and (not names or node.path in ("", *names)):
            refuse_by_attributes(node.attributes, partial(node.storage.name, node.prefix))
    return nodes


def _array_at(root: Node, name: str) -> Node | None:
    if root.is_array or {"", ".", ".."} & set(name.split("/")):
        return None
    node = node_at(root.storage, f"{name}/")
    return node if node and node.is_array else None


class _Converted(NamedReader):
    def __init__(self, root: Node, fields: Fields | None, strict: bool) -> None:
        described = root.attributes["headrace"]
        try:
            if described["version"] != _VERSION:
                raise ValueError(
                    f"{root.name} was written in version {described['version']!r} of Headrace's layout, and "
                    f"this Headrace reads version {_VERSION}. Upgrade it, or convert the data again."
                )
            variables = {
                entry["name"]: partial(_converted_field, root, entry["array"], entry, strict)
                for entry in described["fields"]
            }
            times = described.get("times")
            self._times = times and _converted_field(root, times["array"], {}, strict)
            self._series = Series(
                np.array(described.get("breaks", []), np.int64), None, times["scale"] if times else ""
            )
        except (KeyError, TypeError) as error:
            raise root.damaged(error) from error
        super().__init__(root.name, variables, fields)

    def series(self) -> Series:
        times = np.asarray(self._times.take(np.arange(len(self)))) if self._times else None
        return self._series._replace(times=times).with_gaps()


def _converted_field(root: Node, array: str, entry: Mapping[str, Any], strict: bool) -> Variable:
    from ._array import ZarrVariable

    if (node := _array_at(root, array)) is None:
        raise ValueError(f"{root.name} has lost its array {array!r}. Copy it or convert the data again.")
    variable = ZarrVariable(node, strict)
    if "classes" in entry:
        variable.classes = tuple(entry["classes"])
    if "slice_points" in entry:
        variable.slice_points = tuple(entry["slice_points"])
    return variable
