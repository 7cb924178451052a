"""The key under which a cache folder keeps a reader's samples.

A built-in reader can be pickled, so its state and its storage decide what it reads. The key is a hash of all
of both, and no option can be forgotten in it. State that differs for no reason costs a miss, and no more.
"""

import copyreg
import hashlib
import pickle
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from types import FunctionType, NoneType
from typing import Any, cast

from ...store import DataStore, Ranks
from ...store._internal import Source, group_of, lasting, settings_of
from .._data._reader import Reader, name_of
from .._formats._stamps import Survey

#: Those that pickle or decode samples.
_LIBRARIES = ("headrace", "numpy", "torch", "pillow", "simplejpeg", "imagecodecs", "xarray")


def through_cache(source: Source, reader: Any, store: DataStore, ranks: Ranks) -> Source:
    """The reader's `source`, behind the store's cache folder if it has one. All ranks call this together."""
    settings = settings_of(store)
    if settings.cache is None or (isinstance(reader, Reader) and not reader.on_storage):
        return source
    return lasting(source, settings.cache, settings.cache_size, _key(reader, settings.decoded, ranks))


def _key(reader: Any, decoded: bool, ranks: Ranks) -> str:
    walk, kind = _Walk(), type(reader)
    if not isinstance(reader, Reader):
        facts = (kind.__module__, kind.__qualname__, len(reader), _own_key(reader))
        return walk.digest((_code(), facts)).hex()
    try:
        state = walk.digest((_code(), decoded and reader.encodes, reader))
        if not walk.surveys:
            raise TypeError("it does not say where it is stored")
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise TypeError(
            f"cache= cannot tell whether {name_of(reader)} has changed between launches: {error}. Leave "
            "cache out, or write the data with `headrace convert` and open that."
        ) from None
    host, stored = group_of(ranks).host, cast(bytes | Exception, b"")
    if host.rank == 0:
        try:
            stored = _surveyed(walk.surveys.values())
        except (OSError, ValueError) as error:
            stored = error
    if isinstance(stored := host.meet("looking for changes in the data", stored)[0], Exception):
        raise stored
    return _hash([state, stored]).hex()


def _own_key(reader: Any) -> str:
    # Asked of the class: a wrapper's `__getattr__` would offer that of the dataset in it.
    key = reader.cache_key() if callable(getattr(type(reader), "cache_key", None)) else None
    if not isinstance(key, str) or not key:
        raise TypeError(
            f"cache= cannot tell whether {name_of(reader)} gives the same samples as in an earlier launch. "
            "Give it a method cache_key() that returns a string naming its data, its settings and their "
            "version, or leave cache out."
        )
    return key


@cache
def _code() -> list[Any]:
    """The source too, since a checkout changes under one version number."""
    root = Path(__file__).parents[2]
    files = sorted([*root.glob("stages/**/*.py"), *root.glob("store/_samples/*.py")])
    found: list[Any] = [_hash(file.read_bytes() for file in files)]
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found.append((name, metadata.version(name)))
    return found


def _surveyed(surveys: Iterable[Survey]) -> bytes:
    """It returns when a later write is sure to show, so what is read from then on belongs to these stamps."""
    unsettled = 0.0

    def marks(survey: Survey) -> Iterator[bytes]:
        nonlocal unsettled
        for stamp in survey.stamps():
            unsettled = max(unsettled, stamp.unsettled)
            yield ascii(stamp.mark).encode()

    found = _hash(sorted(_hash([ascii(survey.place).encode(), _hash(marks(survey))]) for survey in surveys))
    time.sleep(unsettled)
    return found


def _hash(parts: Iterable[Any]) -> bytes:
    total = hashlib.sha256()
    for part in parts:
        total.update(b"%d " % len(part))
        total.update(part)
    return total.digest()[:16]


class _Walk:
    """Goes where pickle would. Unlike a pickle, a digest does not show which equal objects are the same."""

    def __init__(self) -> None:
        self.surveys: dict[int, Survey] = {}
        #: Each with its object, whose id would otherwise be used again.
        self._seen: dict[int, tuple[object, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        if type(value) in (str, int, float, bool, NoneType):
            return ascii(value).encode()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"itself"
            self._seen[id(value)] = value, _hash([type(value).__name__.encode(), *self._parts(value)])
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[Any]:
        kind: type[Any] = type(value)
        if kind is Survey:
            self.surveys[id(value)] = value
            return [self.digest(value.place)]
        if hasattr(kind, "cache_facts"):
            return [self.digest(value.cache_facts())]
        if kind in (bytes, bytearray, pickle.PickleBuffer):
            return [pickle.PickleBuffer(value).raw()]
        if kind in (list, tuple, dict):
            return map(self.digest, value.items() if kind is dict else value)
        if kind in (set, frozenset):
            return sorted(map(self.digest, value))
        if not isinstance(value, type | FunctionType):
            reduce = copyreg.dispatch_table.get(kind)
            if not isinstance(reduced := reduce(value) if reduce else value.__reduce_ex__(5), str):
                return [self.digest(list(x) if isinstance(x, Iterator) else x) for x in reduced]
        return [pickle.dumps(value)]  # its name
