"""Objects as flat dicts of plain values, which a later launch compares with its own.

Only the labels that both launches have are compared. So another version of a library, with more attributes,
differs in nothing.
"""

import inspect
import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Real
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

Facts = dict[str, Any]

#: Their objects' text is a setting. That of other objects may be a path or a password, and is left out.
_LIBRARIES = ("torch", "torchvision", "headrace")
_MOST_ITEMS, _DEEPEST, _MOST_FACTS = 64, 8, 1000
_CODE = "the code of "
_OTHER = object()


def facts_of(label: str, value: Any, *, text: bool = False) -> Facts:
    """The value if it is plain; otherwise its kind, and the same for the values and functions within it."""
    return dict(islice(_walk(label, value, text, 0), _MOST_FACTS))


def changes(here: Mapping[str, Any], there: Mapping[str, Any]) -> Iterator[str]:
    for label, now in here.items():
        if label in there and repr(now) != repr(then := there[label]):
            if label.startswith(_CODE):
                yield f"{label.rpartition(' in ')[0]} has changed"
            else:
                yield f"{label} is {now!r} here but {then!r} in the checkpoint"


def attributes(thing: Any) -> dict[str, Any]:
    named = getattr(thing, "__dict__", {}).items()
    return {name: value for name, value in named if not name.startswith("_") and name != "training"}


def plain_attributes(layer: torch.nn.Module) -> Facts:
    """Not its tensors, which may be what it has last computed."""
    named = ((name, x) for name, x in attributes(layer).items() if not isinstance(x, torch.Tensor))
    return {name: plain for name, x in named if (plain := _plain(x, is_librarys(layer))) is not _OTHER}


def code_of(label: str, thing: Any) -> Facts:
    """A checksum of the user's instructions, which comments do not change and Python's version does."""
    if not inspect.isroutine(thing):
        method = "forward" if isinstance(thing, torch.nn.Module) else "__call__"
        thing = inspect.getattr_static(type(thing), method, None)
    function = inspect.unwrap(getattr(thing, "__func__", thing))
    if not isinstance(function, FunctionType) or is_librarys(function):
        return {}
    checksum = _checksum(function.__code__, function.__doc__)
    return {f"{_CODE}{label} in {sys.implementation.cache_tag}": checksum}


def is_librarys(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES


def _walk(label: str, value: Any, text: bool, depth: int) -> Iterator[tuple[str, Any]]:
    inner: Mapping[str, Any] = {}
    if (plain := _plain(value, text)) is not _OTHER:
        yield label, plain
    elif isinstance(value, list | tuple):
        yield label, [_name(each) for each in value[:_MOST_ITEMS]]
        inner = {f"{label}[{number}]": each for number, each in enumerate(value[:_MOST_ITEMS])}
    elif isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        inner = {f"{label}[{key!r}]": x for key, x in value.items() if isinstance(key, str)}
    elif callable(value) or is_librarys(value):
        if not label.endswith("]"):
            yield label, _name(value)
        label, text = f"{label} {_name(value)}", is_librarys(value)
        yield from code_of(label, value).items()
        inner = {f"{label}.{name}": each for name, each in _contents(value).items()}
    for name, each in inner.items() if depth < _DEEPEST else ():
        yield from _walk(name, each, text, depth + 1)


def _contents(value: Any) -> Mapping[str, Any]:
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # a variable that is not set yet
            used = inspect.getclosurevars(value)
            variables = {**used.globals, **used.nonlocals, "defaults": value.__defaults__}
            return {name: x for name, x in variables.items() if _plain(x, False) is not _OTHER}
    if inspect.isclass(value):
        return {}
    return attributes(value) | (dict(value.named_children()) if isinstance(value, torch.nn.Module) else {})


def _plain(value: Any, text: bool) -> Any:
    """Numbers are rounded, since those that a script computes differ a little on another CPU."""
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    if is_dense or isinstance(value, np.ndarray | np.bool_):
        return _plain(value.tolist(), text) if math.prod(value.shape) <= _MOST_ITEMS else _OTHER
    if isinstance(value, Enum | torch.dtype):
        return str(value)
    if value is None or type(value) in (bool, int) or (text and type(value) is str):
        return value
    if isinstance(value, Real):
        number = float(value) if float(value).is_integer() else float(f"{float(value):.6g}")
        return int(number) if number.is_integer() else number
    if isinstance(value, dict) and all(isinstance(key, Real) for key in value):  # milestones
        value = sorted(value.items())
    if isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        items = [_plain(each, text) for each in value]
        return _OTHER if any(each is _OTHER for each in items) else items
    return _OTHER


def _checksum(code: CodeType, docstring: str | None) -> int:
    constants = [
        _checksum(x, None) if isinstance(x, CodeType) else sorted(map(repr, x)) if type(x) is frozenset else x
        for x in code.co_consts
        if not (x is None or (isinstance(x, str) and x == docstring))
    ]
    return zlib.crc32(repr((code.co_code, code.co_names, constants)).encode())


def _name(thing: Any) -> str:
    return thing.__name__ if inspect.isfunction(thing) or inspect.ismethod(thing) else type(thing).__name__
