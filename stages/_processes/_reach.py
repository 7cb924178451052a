"""What the user's code can reach: its random generators, and whatever would not survive a fork."""

import functools
import inspect
import io
import random
import socket
import subprocess
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from .._data._reader import Reader
from .._views._view import View, leaves
from ..transforms import PerSample

GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)

_ATOMS = (str, bytes, int, float, complex, type(None), np.ndarray, np.generic, torch.Tensor, range)
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
#: The walk stops after this many objects. Of a longer container, it takes the first few for the rest.
_MOST_OBJECTS, _LONGEST, _PROBED = 50_000, 2048, 8
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LIBRARIES += tuple(path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
#: These keep threads and files of their own, and look after them in a fork.
_CLOSED_TO_THE_WALK = {"headrace", "logging", "multiprocessing", "tqdm", "trio", "_pytest", "unittest"}


class Reach(NamedTuple):
    #: In an order that depends only on how the objects refer to each other.
    generators: list[Any]
    #: Why a forked copy would be wrong, to follow "since".
    obstacle: str | None
    #: All that the walk has met, but for plain values.
    objects: list[Any]


def reach_of(roots: Mapping[str, Any]) -> Reach:
    """Follows attributes, containers and closures, and the globals that the user's own functions name."""
    generators, obstacle, seen = [], None, dict[int, Any]()
    todo: deque[tuple[str, Any]] = deque(roots.items())
    while todo and len(seen) < _MOST_OBJECTS:
        path, value = todo.popleft()
        if id(value) in seen or issubclass(type(value), _ATOMS):
            continue
        seen[id(value)] = value  # kept, so that its id is not used again
        if issubclass(type(value), GENERATORS):
            generators += [value] * (type(value) is not random.SystemRandom)
        elif kind := _unforkable(value):
            obstacle = obstacle or f"{path} is {kind}"
        else:
            todo.extend((path + step if len(path) < 200 else path, part) for step, part in parts_of(value))
    return Reach(generators, obstacle, list(seen.values()))


def _unforkable(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, socket.socket) and value.fileno() >= 0:
        return "a connection, which processes cannot share"
    if issubclass(kind, Executor) or (issubclass(kind, threading.Thread) and value.is_alive()):
        return "a thread or a pool, which a fork leaves behind"
    if issubclass(kind, subprocess.Popen) and value.returncode is None:
        return "a running program, whose pipes processes cannot share"
    if kind.__module__ == "tensorstore":
        return "TensorStore's, which refuses to run after a fork"
    if issubclass(kind, io.IOBase):
        with suppress(OSError, ValueError):  # closed, or in memory
            own = value.fileno() > 2 and value not in (sys.stdout, sys.stderr)
            if own and value.writable() and "a" not in str(getattr(value, "mode", "")):
                return "a file that is open for writing"
    return None


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Each with the step that leads to it. No code of the user's runs."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        yield from _items(value)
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
    elif issubclass(kind, type):
        own = (base for base in value.__mro__ if _is_users(sys.modules.get(base.__module__)))
        yield from ((f".{name}", part) for base in own for name, part in list(vars(base).items()))
    elif (
        not issubclass(kind, Reader | ModuleType)
        and kind.__module__.partition(".")[0] not in _CLOSED_TO_THE_WALK
    ):
        yield from _attributes(value)
        yield "", kind


def _items(container: Any) -> Iterator[tuple[str, Any]]:
    base = next(kind for kind in _CONTAINERS if issubclass(type(container), kind))
    count = base.__len__(container)
    pairs: Iterable[tuple[Any, Any]] = (
        dict.items(container) if base is dict else enumerate(base.__iter__(container))
    )
    for key, item in list(islice(pairs, count if count <= _LONGEST else _PROBED)):
        if not issubclass(type(item), _ATOMS):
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
    if not function.__code__.co_filename.startswith(_LIBRARIES):
        names = list(_names(function.__code__))
        for name in names:
            found = function.__globals__.get(name)
            yield f"'s global {name}", found
            if isinstance(found, ModuleType) and _is_users(found):
                yield from ((f"'s global {name}.{each}", vars(found).get(each)) for each in names)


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
