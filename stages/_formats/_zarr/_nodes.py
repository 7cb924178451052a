"""The metadata of arrays and groups.

zarr-python's own listing opens every array, and fails if it does not know one of them.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ._storage import Storage

_GROUP_MEMBERS = ("zarr_format", "node_type", "attributes", "consolidated_metadata")
_LISTS_OF_EXTENSIONS = ("codecs", "index_codecs")


@dataclass(frozen=True)
class Node:
    storage: Storage
    prefix: str
    version: Literal[2, 3]
    is_array: bool
    metadata: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    #: What is wrong with the metadata. It is raised only if a field uses the array.
    fault: Exception | None = None

    @property
    def name(self) -> str:
        return self.storage.name(self.prefix)

    @property
    def path(self) -> str:
        return self.prefix.rstrip("/")

    def damaged(self, fault: Exception) -> ValueError:
        return ValueError(
            f"{self.name} has Zarr metadata that is damaged or not supported ({repr(fault)[:300]}). "
            "Write it again, or choose other arrays with fields=."
        )


def node_at(storage: Storage, prefix: str) -> Node | None:
    if (text := storage.get(f"{prefix}zarr.json")) is not None:
        try:
            metadata = _parsed(text)
            attributes = dict(metadata.get("attributes") or {})
            _check_understood(metadata)
            return Node(storage, prefix, 3, metadata["node_type"] == "array", _in_full(metadata), attributes)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            return Node(storage, prefix, 3, is_array=True, fault=error)
    for key in (".zarray", ".zgroup"):
        if (text := storage.get(prefix + key)) is not None:
            attached = storage.get(f"{prefix}.zattrs") or b"{}"
            try:
                return Node(storage, prefix, 2, key == ".zarray", _parsed(text), _parsed(attached))
            except (ValueError, TypeError, RecursionError) as error:
                return Node(storage, prefix, 2, is_array=True, fault=error)
    return None


def descendants(group: Node) -> Iterator[Node]:
    """The arrays and groups below a group, at any depth, in the order of their names."""
    for name in sorted(set(group.storage.children(group.prefix))):
        if child := node_at(group.storage, f"{group.prefix}{name}/"):
            yield child
            if not child.is_array:
                yield from descendants(child)


def _check_understood(metadata: dict[str, Any]) -> None:
    """An unknown member may change what the data mean. zarr-python checks those of arrays."""
    if metadata["zarr_format"] != 3 or metadata["node_type"] not in ("array", "group"):
        raise ValueError(f"a node of type {metadata['node_type']} and format {metadata['zarr_format']}")
    for name, value in metadata.items() if metadata["node_type"] == "group" else ():
        if name not in _GROUP_MEMBERS and not (
            isinstance(value, dict) and value.get("must_understand") is False
        ):
            raise ValueError(f"the extension {name} must be understood")


def _in_full(members: dict[str, Any]) -> dict[str, Any]:
    """A name alone may stand for an extension with no settings, which zarr-python does not know."""
    full = dict(members)
    for key, value in members.items():
        if key in _LISTS_OF_EXTENSIONS and isinstance(value, list):
            full[key] = [{"name": x} if isinstance(x, str) else _in_full(dict(x)) for x in value]
        elif key == "chunk_key_encoding" and isinstance(value, str):
            full[key] = {"name": value}
        elif key == "configuration" and isinstance(value, dict):
            full[key] = _in_full(value)
    return full


def _parsed(text: bytes) -> dict[str, Any]:
    return dict(json.loads(text))
