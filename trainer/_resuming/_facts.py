"""Objects as flat dicts of plain values, which a later launch compares with its own.

Only the labels that both launches have are compared. So another version of a library, with more attributes,
differs in nothing.
"""

import inspect
import math
import sys
import sysconfig
import zlib
from collections.abc import Iterator, Mapping, Sequence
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
#: The `id` of each object that leads to one.
Path = tuple[int, ...]

#: Their objects' text is a setting. That of other objects may be a path or a password, and is left out.
_LIBRARIES = ("torch", "torchvision", "headrace")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_ITEMS, _DEEPEST, _MOST_FACTS = 64, 8, 1000
_CODE = "the code of "
_OTHER = object()


def facts_of(label: str, value: Any, *, text: bool = False, variables: bool = True) -> Facts:
    """The value if it is plain; otherwise its kind, and the same for the values and functions within it.

    A function holds those that it calls, and its plain `variables`.
    """
    return dict(islice(_walk(label, value, text, variables, ()), _MOST_FACTS))


def changes(here: Mapping[str, Any], versions: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for label in changed_labels(here, versions):
        if label.startswith(_CODE):
            yield f"{label.rpartition(' in ')[0]} has changed"
        else:
            then = next(each[label] for each in versions[::-1] if label in each)
            yield f"{label} is {here[label]!r} here but {then!r} in the checkpoint"


def changed_labels(here: Mapping[str, Any], versions: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Those whose value none of the versions has."""
    for label, now in here.items():
        if (then := [repr(each[label]) for each in versions if label in each]) and repr(now) not in then:
            yield label


def attributes(thing: Any) -> dict[str, Any]:
    named = getattr(thing, "__dict__", {}).items()
    return {name: value for name, value in named if not name.startswith("_") and name != "training"}


def layer_settings(layer: torch.nn.Module) -> Facts:
    """Its plain values, single words and functions' names. Its tensors may be what it has last computed."""
    facts = {}
    for name, value in attributes(layer).items():
        if inspect.isroutine(value):
            if not hasattr(type(layer), name):  # sub-grids and hooks replace methods
                facts[name] = _name(value)
        elif not isinstance(value, torch.Tensor | np.ndarray):
            facts[name] = _plain(value, isinstance(value, str) and value.isidentifier())
    return {name: value for name, value in facts.items() if value is not _OTHER}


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


def _walk(label: str, value: Any, text: bool, variables: bool, above: Path) -> Iterator[tuple[str, Any]]:
    inner: Mapping[str, Any] = {}
    if (plain := _plain(value, text)) is not _OTHER:
        yield label, plain
    elif isinstance(value, list | tuple):
        yield label, [_name(each) for each in value[:_MOST_ITEMS]]
        inner = {f"{label}[{number}]": each for number, each in enumerate(value[:_MOST_ITEMS])}
    elif isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        inner = {f"{label}[{key!r}]": x for key, x in value.items() if isinstance(key, str)}
    elif callable(value) or is_librarys(value):  # the built-in transforms are not callable
        if not label.endswith("]"):
            yield label, _name(value)
        label, text = f"{label} {_name(value)}", is_librarys(value)
        yield from code_of(label, value).items()
        inner = {f"{label}.{name}": each for name, each in _contents(value, variables).items()}
    for name, each in inner.items() if len(above) < _DEEPEST and id(value) not in above else ():
        yield from _walk(name, each, text, variables, (*above, id(value)))


def _contents(value: Any, variables: bool) -> Mapping[str, Any]:
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    function, owner = (value.__func__, value.__self__) if inspect.ismethod(value) else (value, None)
    if isinstance(function, FunctionType):
        used = _used_by(function, owner)
        return {name: x for name, x in used if _is_part(x) or (variables and _plain(x, False) is not _OTHER)}
    if inspect.isclass(value):
        return {}
    return attributes(value) | (dict(value.named_children()) if isinstance(value, torch.nn.Module) else {})


def _used_by(function: FunctionType, owner: object) -> Iterator[tuple[str, Any]]:
    """The variables that the user's function names, and what it names of them, as in `args.epochs`."""
    code = function.__code__
    if code.co_filename.startswith(_INSTALLED) or is_librarys(function):
        return
    words = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    with suppress(ValueError):  # a variable that is not set yet
        used = inspect.getclosurevars(function)
        named = {**used.globals, **used.nonlocals, "defaults": function.__defaults__}
        for name, value in (named | ({} if owner is None else {"self": owner})).items():
            yield name, value
            members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            if not (callable(value) or inspect.ismodule(value)):
                yield from ((f"{name}.{word}", members[word]) for word in sorted(words) if word in members)


def _is_part(value: Any) -> bool:
    """Whether a function that names it is likely to call it. A network is described elsewhere."""
    is_network = isinstance(value, torch.nn.Module) and any(True for _ in value.parameters())
    return callable(value) and not (is_network or inspect.isclass(value))


def _plain(value: Any, text: bool) -> Any:
    """Numbers are rounded, since those that a script computes differ a little on another CPU."""
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta
    if is_dense or isinstance(value, np.ndarray | np.bool_):
        if (size := math.prod(value.shape)) > _MOST_ITEMS:  # only a library's is sure to be a setting
            return f"{size} numbers of mean size {float(abs(value * 1.0).mean()):.4g}" if text else _OTHER
        return _plain(value.tolist(), text)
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
    is_named = inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isbuiltin(thing)
    return str(thing.__name__ if is_named or isinstance(thing, np.ufunc) else type(thing).__name__)
