"""From a path or a URL to the reader of a Zarr store."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..._data._axes import axis_of
from ..._data._named import Fields, NamedReader, wanted_names
from ..._data._reader import Reader, listed
from ..._data._variable import Variable, Variables, lone, members
from .._conventions import check_first_dimensions
from ._nodes import Node, descendants, node_at
from ._remote import Remote
from ._storage import METADATA, Archive, Folder, Storage
from ._xarray import data_arrays, decoded, dimensions_of

#: The version of the attribute `headrace`, in which `headrace convert` describes the fields.
_VERSION = 1


def is_zarr(path: Path, head: bytes) -> bool:
    if head.startswith(b"PK"):
        return Archive.holds_zarr(path)
    return any((path / name).is_file() for name in METADATA)


def open_zarr(
    path: Path, fields: Fields | None, *, strict: bool | None = None, dimension: str | int | None = None
) -> Reader:
    return _open(Folder(path) if path.is_dir() else Archive(path), fields, strict, dimension)


def open_zarr_url(
    url: str,
    fields: Fields | None,
    *,
    strict: bool | None = None,
    dimension: str | int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Reader:
    return _open(Remote(url, storage_options or {}), fields, strict, dimension)


def _open(
    storage: Storage, fields: Fields | None, strict: bool | None, dimension: str | int | None
) -> Reader:
    root = node_at(storage, "")
    if root is None:
        raise FileNotFoundError(
            f"there is no Zarr store at {storage.name()}: it has none of {listed(METADATA)}. Check the "
            "address. Zip files and other formats must be copied to a disk first."
        )
    if root.is_array:
        variables = lone(_variable(root, bool(strict), dimension))
    elif "headrace" in root.attributes and dimension is None:
        # `convert` writes every chunk, so one that is missing was lost.
        variables = _converted(root, strict is not False)
    else:
        arrays = (
            _data_arrays(root, dimension) if fields is None else _named_arrays(root, wanted_names(fields))
        )
        variables = {
            name: open_ for node in arrays for name, open_ in _columns(node, bool(strict), dimension).items()
        }
    return NamedReader(root.name, variables, fields)


def _variable(node: Node, strict: bool, dimension: str | int | None = None) -> Variable:
    from ._array import ZarrVariable

    axis = axis_of(node.name, dimension, len(node.metadata.get("shape", ())), dimensions_of(node))
    stored = ZarrVariable(node, strict, axis)
    variable, names = decoded(node, stored, stored.fill_value), dimensions_of(node)
    if names and all(names):
        variable.dimensions = (names[axis], *names[:axis], *names[axis + 1 :])
    return variable


def _columns(node: Node, strict: bool, dimension: str | int | None) -> Variables:
    open_: Callable[[], Variable] = partial(_variable, node, strict, dimension)
    in_v2, in_v3 = node.metadata.get("dtype"), node.metadata.get("data_type")
    structured = isinstance(in_v2, list) or "struct" in str(in_v3)
    return members(open_, open_().dtype, f"{node.path}/") if structured else {node.path: open_}


def _data_arrays(root: Node, dimension: str | int | None) -> list[Node]:
    try:
        arrays = data_arrays([root, *descendants(root)])
    except LookupError as error:
        raise ValueError(str(error)) from None
    if dimension is None:
        check_first_dimensions(root.name, {node.path: dimensions_of(node) for node in arrays})
    # What lacks a named dimension, such as a map of the land, has no row per sample.
    return [node for node in arrays if dimension in dimensions_of(node)] or arrays


def _named_arrays(root: Node, names: list[str]) -> list[Node]:
    """Just those arrays, as a listing may be slow or impossible. If one is absent, all, for the message."""
    found = {name: node for name in names if (node := _array_at(root, name))}
    if len(found) == len(names):
        return list(found.values())
    try:
        return [node for node in descendants(root) if node.is_array]
    except LookupError:
        absent = listed(name for name in names if name not in found)
        raise ValueError(f"{root.name} has no array named {absent}. Check the names in fields=.") from None


def _array_at(root: Node, name: str) -> Node | None:
    if {"", ".", ".."} & set(name.split("/")):
        return None
    node = node_at(root.storage, f"{name}/")
    return node if node and node.is_array else None


def _converted(root: Node, strict: bool) -> Variables:
    described = root.attributes["headrace"]
    try:
        if described["version"] != _VERSION:
            raise ValueError(
                f"{root.name} was written in version {described['version']!r} of Headrace's layout, and this "
                f"Headrace reads version {_VERSION}. Upgrade it, or convert the data again."
            )
        return {
            entry["name"]: partial(_converted_field, root, entry["array"], entry, strict)
            for entry in described["fields"]
        }
    except (KeyError, TypeError) as error:
        raise root.damaged(error) from error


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
