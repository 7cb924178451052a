"""What a torch `IterableDataset` does by itself, as its code and its values show. None of its code runs.

Where the signs mislead, the dataset is left to itself, as it would be in `DataLoader(num_workers=0)`.
"""

import dis
import io
import logging
import re
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib import import_module
from itertools import islice, pairwise
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ....store import Ranks
from ....store._internal import group_of
from ..._processes import parts_of, reach_of

_log = logging.getLogger("headrace.loader")

_OF_RANKS = re.compile(r"(^|_)(rank|procid|process_index)($|_)", re.IGNORECASE)
_SEEDING = {"seed", "manual_seed", "setstate", "set_state", "set_rng_state", "bit_generator"}
_SHUFFLING = {"shuffle", "permutation", "randperm"}
_HUGGING_FACE = "datasets.iterable_dataset"
#: These divide a dataset only as its values say.
_KNOWN = ("torch.utils.data.dataset", _HUGGING_FACE, "datasets.arrow_dataset")
_PLAIN = (str, bytes, int, float, range, np.generic, PurePath)
_MOST_NUMBERS = 2**16

#: By `id`, the datasets that ranks have shared out. Reading has made them differ, so they are not compared.
_shared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Habits:
    def __init__(self, source: object) -> None:
        reach = reach_of({"": source})
        self._source, self._objects = source, reach.objects
        functions = [x for x in _with_methods(reach.objects) if type(x) is FunctionType]
        codes = [x.__code__ for x in functions if x.__module__ not in _KNOWN]
        names = {name for code in codes for _, name in _names(code)}
        # `self.seed` is a number, and what `__init__` seeds only tells where a generator begins.
        reading = (pair for code in codes if code.co_name != "__init__" for pair in _names(code))
        seeded = {owner for owner, name in reading if name in _SEEDING and owner != "self"}
        wraps_hugging_face = any(type(x).__module__ == _HUGGING_FACE for x in reach.objects)

        self.asks_worker = wraps_hugging_face or "get_worker_info" in names
        self._word_for_rank = min(filter(_OF_RANKS.search, names), default=None)
        #: Whether ranks may each take a part of one random order, which they must then draw alike.
        self.divides_a_shuffle = bool(names & _SHUFFLING and (self.asks_worker or self._word_for_rank))
        #: Whether it seeds or restores the global generators, and so counts on how they go on.
        self.seeds_globals = bool(seeded & {"random", "torch"})
        #: Its own generators, unless it looks after them. Hugging Face's stand for the user's `seed=`.
        self.generators = {} if wraps_hugging_face or seeded - {"random", "torch"} else reach.generators

    def leaves_dividing_to_workers(self, ranks: Ranks) -> bool:
        """Whether all ranks have the same dataset, and it does not divide itself by rank. All call this."""
        known = _shared.get(id(self._source)) is self._source
        own = (self._word_for_rank, None if known else sum(map(_digest, _telling(self._objects))))
        words, digests = zip(*group_of(ranks).meetings.meet("making a Loader", own), strict=True)
        reason = next((f"its code names {word!r}" for word in words if word), None)
        reason = reason or ("its values differ between the ranks" if len(set(digests)) > 1 else None)
        if self.asks_worker and ranks.rank == 0:
            told = f"must divide itself, since {reason}" if reason else "is shared out by the loader"
            _log.info("Among the ranks, the stream %s %s.", type(self._source).__name__, told)
        if not reason:
            _shared[id(self._source)] = self._source
        return not reason


def part_of(source: Any, ranks: Ranks) -> Any | None:
    """This rank's part of a Hugging Face stream. As a worker, a shuffled one cannot load its own state."""
    if type(source).__module__ != _HUGGING_FACE:
        return None
    return import_module("datasets.distributed").split_dataset_by_node(source, ranks.rank, ranks.size)


def _with_methods(objects: list[Any]) -> Iterator[Any]:
    """The walk leaves out the methods of libraries' classes, and a library's dataset may ask for its rank."""
    yield from objects
    for kind in {type(x) for x in objects if issubclass(type(x), IterableDataset)}:
        yield from (method for base in kind.__mro__ for method in vars(base).values())


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> set[tuple[str, str]]:
    """The names that it uses, also of environment variables, each after that which it is an attribute of."""
    found = set()
    for before, step in pairwise(dis.get_instructions(code)):
        value, owner = step.argval, before.argval
        if isinstance(value, CodeType):
            found |= _names(value)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            # Python 3.13 loads two variables in one step.
            found.add((str(owner[-1] if isinstance(owner, tuple) and owner else owner), value))
        elif isinstance(value, str) and (step.opcode in dis.hasname + dis.hasfree or value.isupper()):
            found.add(("self", value))
    return found


def _telling(objects: list[Any]) -> list[Any]:
    """Without fsspec's file systems and its caches of them, which hold a token of their process."""
    systems = {str(id(x)): x for x in objects if _is_file_system(x)}
    caches = [x for x in objects if type(x) is dict and any(map(_is_file_system, islice(x.values(), 1)))]
    left_out = set(map(id, reach_of(systems).objects + caches))
    return [x for x in objects if id(x) not in left_out]


def _is_file_system(value: object) -> bool:
    return any(base.__name__ == "AbstractFileSystem" for base in type(value).__mro__)


def _digest(holder: Any) -> int:
    """Of the plain values that an object holds directly. Only in a sequence does their order count."""
    kind = type(holder)
    values: Iterable[Any]
    if kind in (list, tuple, deque):
        return zlib.crc32(b",".join(map(_as_bytes, holder)))
    if kind in (set, frozenset):
        values = holder
    elif issubclass(kind, PurePath):
        values = [holder]
    elif issubclass(kind, io.IOBase):
        values = [getattr(holder, "name", None)]
    elif issubclass(kind, dict):
        values = (x for pair in dict.items(holder) for x in pair)
    else:
        values = [part for _, part in parts_of(holder)]
        if kind.__module__ == _HUGGING_FACE:  # a shuffle with no seed orders the shards otherwise on each
            values += [repr(x.bit_generator.state) for x in values if isinstance(x, np.random.Generator)]
    return sum(zlib.crc32(_as_bytes(value)) for value in values)


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        some = value.flat[:: value.size // _MOST_NUMBERS + 1]
        return repr((value.shape, some.tolist())).encode()
    if isinstance(value, torch.Tensor):
        plain = value.layout == torch.strided and not value.is_meta
        numbers = value.reshape(-1)[:: value.numel() // _MOST_NUMBERS + 1].tolist() if plain else None
        return repr((value.shape, numbers)).encode()
    return repr(value).encode() if isinstance(value, _PLAIN) else b""
