"""Messages between a loader and its workers: a pickle, its large arrays, and why one cannot be made."""

import dataclasses
import inspect
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from .._views._view import View, leaves
from ._arrays import LARGE, reduce_lasting, reduce_tensor

#: How far into an object the part that cannot be pickled is looked for.
_DEEPEST = 12
#: Classes that no import would find, such as a script's, by their `id` in the parent. Sent back as itself,
#: cloudpickle would replace the methods of the parent's class with copies that have other globals.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, known: Container[int] | None, lasting: bool) -> None:
        self.file = io.BytesIO()
        self.large: list[memoryview] = []
        #: The classes that were sent whole.
        self.sent: list[tuple[int, type]] = []
        self._known, self._lasting = known, lasting
        large = self.large

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= LARGE:
                large.append(raw)
            return raw.nbytes < LARGE

        super().__init__(self.file, protocol=5, buffer_callback=stays_inside)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            return reduce_tensor(value, lasting=self._lasting)
        if kind is CodeType:  # cloudpickle drops the file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if self._lasting and (kind is np.ndarray or kind is np.memmap):
            return reduce_lasting(value)
        if self._known is not None and (kind is FunctionType or issubclass(kind, type)):
            _send_whole_if_unfindable(sys.modules.get(value.__module__))
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not issubclass(kind, type):
            return reduced
        if self._known is None:
            number = next((number for number, own in _classes.items() if own is value), None)
            return reduced if number is None else (_class, (number,))
        if id(value) in self._known:
            return _class, (id(value),)
        _classes[id(value)] = value
        self.sent.append((id(value), value))
        return reduced


def pack(
    value: Any, known: Container[int] | None = None, *, lasting: bool = False
) -> tuple[list[memoryview], dict[int, type]]:
    """The pieces of a message, and the classes that it holds whole.

    A parent says which classes its workers have `known`. What is `lasting` is kept by each worker, so its
    arrays are made to share memory.
    """
    pickler = _Pickler(known, lasting)
    # The list is complete by the time that its turn comes.
    pickler.dump((value, pickler.sent))
    return [pickler.file.getbuffer(), *pickler.large], dict(pickler.sent)


def unpack(pieces: Sequence[Any]) -> Any:
    value, classes = pickle.loads(pieces[0], buffers=pieces[1:])
    _classes.update(classes)
    return value


def _class(number: int) -> type:
    return _classes[number]


@cache
def _send_whole_if_unfindable(module: ModuleType | None) -> None:
    """cloudpickle takes any loaded module for importable, but one that was loaded from a path is not."""
    file = getattr(module, "__file__", None)
    if module is None or not str(file).endswith(".py") or module.__name__ == "__main__":
        return
    top = module.__name__.partition(".")[0]
    found = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    if found is None or (top == module.__name__ and found.origin not in (file, "frozen")):
        cloudpickle.register_pickle_by_value(module)


def unpicklable(roots: Mapping[str, Any], error: Exception, remedy: str) -> TypeError:
    """The error for when pickling `roots`, which are given by name, has raised `error`."""
    path, value, seen = "", None, set[int]()
    parts: Iterator[tuple[str, Any]] = iter(roots.items())
    for _ in range(_DEEPEST):
        if (found := next((x for x in parts if id(x[1]) not in seen and _fails(x[1])), None)) is None:
            break
        path, value = path + found[0], found[1]
        seen.add(id(value))
        parts = _parts(value)
    what = f"{path}, a {type(value).__name__}," if path else " or ".join(roots)
    return TypeError(f"{what} cannot be pickled ({error}), so it cannot go to another process. {remedy}")


def _fails(value: Any) -> bool:
    try:
        pack(value, (), lasting=True)
    except Exception:
        return True
    return False


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, View):
        yield from ((f"'s {type(leaf).__name__}", leaf) for leaf in leaves(value))
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{place}]", item) for place, item in enumerate(value))
    elif dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        yield from ((f".{x.name}", getattr(value, x.name)) for x in dataclasses.fields(value))
    elif inspect.ismethod(value):
        yield ".__self__", value.__self__
    elif inspect.isfunction(value):
        with suppress(ValueError):  # a variable that has no value yet
            used = inspect.getclosurevars(value)
            variables = {**used.globals, **used.nonlocals}
            yield from ((f"'s variable {name!r}", item) for name, item in variables.items())
    else:
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
        if _fails(type(value)):
            methods = inspect.getmembers_static(type(value), inspect.isfunction)
            yield from ((f".{name}", method) for name, method in methods)
