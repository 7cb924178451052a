"""Counting and naming the items that pass through a pipeline."""

import reprlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any


class Cargo(ABC):
    """An item that knows its size and name, alone or in a list. Any other item counts as one sample."""

    __slots__ = ()

    @abstractmethod
    def measure(self) -> tuple[int, int]:
        """How many samples and how many bytes it holds."""

    @abstractmethod
    def describe(self) -> str:
        """What an error calls it."""


def size_of(item: Any, depth: int = 4) -> int:
    """The bytes in arrays, tensors and text, looked for in containers and attributes a few levels deep."""
    if type(item) is dict and depth:  # first, since most batches are
        return sum([size_of(value, depth - 1) for value in item.values()])
    if isinstance(item, (bytes, bytearray, str)):
        return len(item)
    if isinstance(item, (int, float)):
        return 8
    try:
        # Asked of the type, since a dict with attribute access raises KeyError for what it lacks.
        if hasattr(type(item), "nbytes") and isinstance(size := item.nbytes, int):
            return size
    except RuntimeError:  # a sparse tensor has no simple size
        return sys.getsizeof(item)
    if hasattr(type(item), "getbands"):  # a Pillow image
        return int(item.width * item.height * len(item.getbands()))
    if depth:
        if isinstance(item, Mapping):
            return sum(size_of(value, depth - 1) for value in item.values())
        if isinstance(item, list | tuple):
            # A long list is estimated from an even sample, since this runs on the loop.
            probes = item[:: len(item) // 64 + 1]
            return sum(size_of(value, depth - 1) for value in probes) * len(item) // max(1, len(probes))
        if hasattr(item, "__dict__"):
            return size_of(vars(item), depth - 1)
    return sys.getsizeof(item)


def _is_cargo_list(item: Any) -> bool:
    return type(item) is list and bool(item) and isinstance(item[0], Cargo)


def measure(item: Any) -> tuple[int, int]:
    if _is_cargo_list(item):
        samples, sizes = zip(*[each.measure() for each in item], strict=True)
        return sum(samples), sum(sizes)
    return item.measure() if isinstance(item, Cargo) else (1, size_of(item))


def name_of(item: Any) -> str | None:
    """What an item calls itself, if anything."""
    if _is_cargo_list(item):
        return str(item[0].describe()) + f" and the next {len(item) - 1}" * (len(item) > 1)
    return item.describe() if isinstance(item, Cargo) else None


def describe(item: object, number: int) -> str:
    return name_of(item) or f"item {number} ({reprlib.repr(item)})"
