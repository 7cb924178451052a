"""What the user's code can reach: its random generators, and the handles that a fork would share."""

import functools
import gc
import inspect
import random
import sys
import sysconfig
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from .._data._reader import Reader
from .._views._view import View, leaves
from ..transforms import PerSample

GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_GLOBAL = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]

_ATOMS = (str, bytes, int, float, complex, type(None), np.ndarray, np.generic, torch.Tensor, range)
_CACHED = type(functools.cache(int))
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
#: The walk stops after this many objects. Of a long container of containers, or of a longer one of anything,
#: it takes the first few for the rest.
_MOST_OBJECTS, _LONG, _LONGEST, _PROBED = 50_000, 64, 2048, 8
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LIBRARIES += tuple(path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
#: What these hold is their own affair, also in a fork.
_CLOSED_TO_THE_WALK = {
    "headrace",
    "logging",
    "multiprocessing",
    "tqdm",
    "trio",
    "_pytest",
    "unittest",
    "threading",
    "concurrent",
}


class Reach(NamedTuple):
    #: By the path that leads to each, which depends only on how the objects refer to each other.
    generators: dict[str, Any]
    #: All that the walk has met, by path, but for plain values.
    found: list[tuple[str, Any]]

    @property
    def objects(self) -> list[Any]:
        return [value for _, value in self.found]


def reach_of(roots: Mapping[str, Any]) -> Reach:
    """Follows attributes, containers and closures, and the globals that functions name."""
    whole: set[int] = set()
    # No item stands for the rest of a container whose items have generators of their own.
    while more := _with_generators(reach := _walk(roots, whole)) - whole:
        whole |= more
    return reach


def _with_generators(reach: Reach) -> set[int]:
    """The `id` of each long container that leads to more than one."""
    above = Counter(path[:end] for path in reach.generators for end, x in enumerate(path) if x == "[")
    found = (value for path, value in reach.found if above.get(path, 0) > 1) if above else ()
    return {id(x) for x in found if issubclass(type(x), _CONTAINERS) and _base(x).__len__(x) > _LONG}


def _walk(roots: Mapping[str, Any], whole: set[int]) -> Reach:
    generators: dict[str, Any] = {}
    seen: dict[int, tuple[str, Any]] = {}
    # The items of long containers come last, so that annotations cannot use up the walk.
    todo, later = deque(roots.items()), deque[tuple[str, Any]]()
    while (todo or later) and (whole or len(seen) < _MOST_OBJECTS):
        path, value = (todo or later).popleft()
        if id(value) in seen or issubclass(kind := type(value), _ATOMS):
            continue
        seen[id(value)] = path, value  # kept, so that its id is not used again
        if not issubclass(kind, GENERATORS):
            parts = [(path + step, part) for step, part in parts_of(value, whole=id(value) in whole)]
            (later if issubclass(kind, _CONTAINERS) and len(parts) > _PROBED else todo).extend(parts)
        elif kind is not random.SystemRandom and not any(value is each for each in _GLOBAL):
            generators[path + "'" * len(generators) * (path in generators)] = value
    return Reach(generators, list(seen.values()))


def parts_of(value: Any, *, whole: bool) -> Iterator[tuple[str, Any]]:
    """Each with the step that leads to it. No code of the user's runs."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        yield from _items(value, whole)
    if kind in _CONTAINERS:
        return
    if issubclass(kind, View):
        yield from ((f"'s {type(leaf).__name__}", leaf) for leaf in leaves(value))
    elif kind is PerSample:
        yield ".fn", value.fn
    elif kind is np.random.Generator:
        yield "", value.bit_generator
    elif kind is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif kind is MethodType or inspect.isbuiltin(value):
        yield from (("", value.__self__), ("", getattr(value, "__func__", None)))
    elif kind in (staticmethod, classmethod, property):
        yield "", value.fget if kind is property else value.__func__
    elif kind is FunctionType:
        yield from _variables(value)
    elif kind is GeneratorType:
        yield "'s variables", dict(value.gi_frame.f_locals) if value.gi_frame else None
    elif kind is _CACHED:
        yield "'s cache", [x for x in gc.get_referents(value) if not isinstance(x, type)]
    elif issubclass(kind, threading.local):
        yield "", vars(value)
    elif issubclass(kind, type):
        yield from _library_generators(sys.modules.get(value.__module__))
        own = (base for base in value.__mro__ if _is_users(sys.modules.get(base.__module__)))
        yield from ((f".{name}", part) for base in own for name, part in list(vars(base).items()))
    elif (
        not issubclass(kind, Reader | ModuleType)
        and kind.__module__.partition(".")[0] not in _CLOSED_TO_THE_WALK
    ):
        yield from _attributes(value)
        yield "", kind


def _base(container: Any) -> Any:
    return next(kind for kind in _CONTAINERS if issubclass(type(container), kind))


def _items(container: Any, whole: bool) -> Iterator[tuple[str, Any]]:
    base = _base(container)
    count = 0 if whole else base.__len__(container)
    pairs: Iterable[tuple[Any, Any]] = (
        dict.items(container) if base is dict else enumerate(base.__iter__(container))
    )
    for place, (key, item) in enumerate(list(islice(pairs, None if count <= _LONGEST else _PROBED))):
        if not (
            issubclass(type(item), _ATOMS)
            or (type(item) in _CONTAINERS and count > _LONG and place >= _PROBED)
        ):
            yield f"[{key!r}]" if type(key) in (str, int) else "[…]", item


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    with suppress(AttributeError):
        yield from ((f".{name}", x) for name, x in list(object.__getattribute__(value, "__dict__").items()))
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            with suppress(AttributeError):
                if inspect.ismemberdescriptor(slot):
                    yield f".{name}", slot.__get__(value)


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            yield f"'s variable {name}", cell.cell_contents
    yield "'s defaults", (function.__defaults__, function.__kwdefaults__)
    if function.__code__.co_filename.startswith(_LIBRARIES):
        yield from _library_generators(sys.modules.get(function.__module__))
    else:
        names = list(_names(function.__code__))
        for name in names:
            found = function.__globals__.get(name)
            yield f"'s global {name}", found
            if isinstance(found, ModuleType) and _is_users(found):
                yield from ((f"'s global {name}.{each}", vars(found).get(each)) for each in names)


def _library_generators(module: ModuleType | None) -> Iterator[tuple[str, Any]]:
    """Of an installed module's globals, only generators are followed."""
    for name, value in list(vars(module).items()) if module and not _is_users(module) else ():
        if issubclass(type(value), (*GENERATORS, np.random.Generator)):
            yield f"'s global {name}", value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_users(module: ModuleType | None) -> bool:
    """A notebook's module has no file, and one that was loaded from a path may not be listed."""
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return bool(file) and not str(file).startswith(_LIBRARIES) and not module.__name__.startswith("headrace.")
