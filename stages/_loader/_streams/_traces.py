"""What drawing does to a stream's objects: whether it uses something up, and taking back the rest."""

import io
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from socket import socket
from typing import Any

from torch.utils.data import IterableDataset

from ..._processes import reach_of


class Traces:
    """The stream as it is before a pass. None of its code runs."""

    def __init__(self, source: object) -> None:
        self._source = source
        objects = reach_of({"": source}).objects
        self._files = [(x, place) for x in objects if (place := _place_in(x)) is not None]
        self._supplies = [x for x in objects if x is not source and _is_supply(x)]
        self._sizes = [(x, len(x)) for x in objects if type(x) in (list, deque, dict, set)]
        datasets = [vars(x) for x in objects if issubclass(type(x), IterableDataset)]
        self._attributes = [(values, values.copy()) for values in datasets]
        self._orders = [(x, x[:]) for values in datasets for x in values.values() if type(x) is list]
        self._counts = [(x, _counts(x)) for x in objects]

    def uses_up(self) -> bool:
        """Whether it still holds an iterator or a queue that it had before, or something that has shrunk."""
        held = set(map(id, reach_of({"": self._source}).objects))
        shrunk = (x for x, size in self._sizes if len(x) < size)
        return any(id(x) in held for x in (*self._supplies, *shrunk))

    def are_slight(self) -> bool:
        """Whether `take_back` would leave it as it was."""
        restored = {id(x) for x, _ in self._attributes}
        moved = (x for x, counts in self._counts if _counts(x) != counts)
        return not self.uses_up() and all(id(_values(x)) in restored for x in moved)

    def take_back(self) -> None:
        """A dataset may count its passes, shuffle its list in place, or note that it is no worker."""
        for values, before in self._attributes:
            values.clear()
            values.update(before)
        for values, before in self._orders:
            if len(values) == len(before):
                values[:] = before
        for file, place in self._files:
            if not file.closed:
                file.seek(place)


def _place_in(value: Any) -> int | None:
    with suppress(OSError, ValueError):
        if issubclass(type(value), io.IOBase) and value.readable():
            return value.tell() if value.seekable() else None
    return None


def _is_supply(value: Any) -> bool:
    if issubclass(kind := type(value), io.IOBase):
        return not value.closed and value.readable() and _place_in(value) is None
    return issubclass(kind, Iterator | AsyncIterator | socket) or hasattr(kind, "get_nowait")


def _values(holder: Any) -> Any:
    with suppress(AttributeError):
        return holder if type(holder) is dict else object.__getattribute__(holder, "__dict__")
    return {}


def _counts(holder: Any) -> dict[Any, int]:
    """Any of them may be a place in the data."""
    return {name: value for name, value in list(_values(holder).items()) if type(value) is int}
