"""The names of the arrays in a group, and which of them are data."""

import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._data._machine import is_machine_fault
from ..._data._reader import quoted
from .._labelled import described_by
from .._unread import refuse_by_attributes
from ._files import check_named_file, h5py, is_about_locks

_log = logging.getLogger("headrace.stages")

#: Where MATLAB keeps the contents of cells and objects.
_INTERNAL = {"#refs#", "#subsystem#"}


class Entry(NamedTuple):
    """A dataset by its path within the group, and the way to one member if it is compound."""

    path: str
    members: tuple[str, ...] = ()


def catalog(group: Any, source: str) -> tuple[dict[str, Entry], list[str]]:
    """Every array by name, and the names of those that are not dimension scales or coordinates."""
    entries: dict[str, Entry] = {}
    describing: set[str] = set()
    for path, dataset in _datasets(group, "", {group.id}, source):
        for members in _leaves(dataset.dtype):
            entries["/".join((path, *members))] = Entry(path, members)
        if dataset.is_scale:
            describing.add(path)
        describing.update(described_by(path, dataset.attrs))
    data = [name for name, entry in entries.items() if entry.path not in describing]
    return entries, data or list(entries)


def find(group: Any, name: str) -> Entry | None:
    """The array at `name`, without a walk over the whole file."""
    steps = name.strip("/").split("/")
    node = group
    for count, step in enumerate(steps, 1):
        _refuse_unread(node)
        node = _child(node, step) if step else None
        if isinstance(node, h5py().Dataset):
            members = tuple(steps[count:])
            return Entry("/".join(steps[:count]), members) if members in _leaves(node.dtype) else None
        if not isinstance(node, h5py().Group):
            break
    return None


def subgroups(group: Any) -> list[str]:
    kind = h5py().Group
    return [name for name in _names(group) if isinstance(_child(group, name), kind)]


def _child(group: Any, name: str) -> Any:
    links, encoded = group.id.links, name.encode(errors="surrogateescape")
    if name != "." and links.exists(encoded) and links.get_info(encoded).type == h5py().h5l.TYPE_EXTERNAL:
        check_named_file(group, os.fsdecode(links.get_val(encoded)[0]))
    try:
        return group[name]
    except KeyError as error:
        if is_about_locks(error) or is_machine_fault(error):  # so it is not missing
            raise
        return None


def _names(group: Any) -> list[str]:
    # h5py gives a name that is not UTF-8 as bytes, which no field could name.
    return [name for name in group if isinstance(name, str) and name not in _INTERNAL]


def _refuse_unread(group: Any) -> None:
    refuse_by_attributes(group.attrs, lambda: f"{group.name!r} in {quoted(group.file.filename)}")


def _datasets(group: Any, prefix: str, above: set[Any], source: str) -> Iterator[tuple[str, Any]]:
    """Unlike h5py's `visit`, this follows soft and external links."""
    _refuse_unread(group)
    for name in _names(group):
        node = _child(group, name)
        if node is None:
            if isinstance(group.get(name, getlink=True), h5py().HardLink):
                raise OSError(f"the object {prefix + name!r} cannot be opened")
            _log.warning("%r in %s is a link to something missing, so it is left out.", prefix + name, source)
        elif isinstance(node, h5py().Dataset):
            yield prefix + name, node
        elif isinstance(node, h5py().Group) and node.id not in above:
            yield from _datasets(node, f"{prefix}{name}/", above | {node.id}, source)


def _leaves(dtype: np.dtype[Any]) -> list[tuple[str, ...]]:
    base = dtype.base
    if not base.names:
        return [()]
    return [(name, *rest) for name in base.names for rest in _leaves(base[name])]
