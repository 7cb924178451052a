"""Finding the part of an object that cannot be pickled."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from .._views._view import View, leaves
from ._pickling import pack

_DEEPEST = 12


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
