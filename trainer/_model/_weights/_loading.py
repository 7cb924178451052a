"""Taking chosen weights and buffers from a save."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.parameter import is_lazy

from ....store._internal import read_stored
from ..._checks import matches, some, type_and_shape
from ..._layouts._layout import Layout
from ._files import Values, read_tensors

#: What `torch.compile` adds at any depth, and torch's parallel wrappers at the front.
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_PARALLEL = re.compile(r"^(module\.)+")


@dataclass(frozen=True)
class LoadReport:
    """The names of weights and buffers, by what became of them."""

    path: Path
    loaded: tuple[str, ...]
    #: Asked for, but not in the file.
    missing: tuple[str, ...]
    #: In the file, but not asked for.
    unused: tuple[str, ...]
    #: Of another shape or kind of number, and so left as they were; with the difference in words.
    mismatched: Mapping[str, str]

    def __str__(self) -> str:
        lines = [f"Loaded {len(self.loaded):,} tensors from {str(self.path)!r}."]
        lists = {"Missing there": self.missing, "Unused": self.unused}
        lines += [f"{title}: {some(names)}." for title, names in lists.items() if names]
        if self.mismatched:
            first, difference = next(iter(self.mismatched.items()))
            lines += [f"Of another shape or type: {some(self.mismatched)} ({first!r} is {difference})."]
        return " ".join(lines)


def load(
    layout: Layout,
    path: Path,
    patterns: Collection[str],
    key: str | None,
    rename: Callable[[str], str] | None,
) -> LoadReport:
    here = {name: x for name, x in layout.outline().items() if isinstance(x, torch.Tensor)}
    firsts = {name: name for name in here} | layout.parts.first_names()
    wanted = {firsts[name]: None for name in (matches(patterns, here) if patterns else here)}
    path, there = read_tensors(path, key, layout.parts.name)
    sources: dict[str, str] = {}
    unused = []
    for source, name in _targets(there, here, rename).items():
        if name is None or firsts[name] not in wanted:
            unused.append(source)
        elif not _same(there[earlier := sources.setdefault(firsts[name], source)], there[source]):
            raise ValueError(
                f"{earlier!r} and {source!r} differ in {str(path)!r}, but both are {firsts[name]!r} here, so "
                "no weights were loaded. Pass rename= to send one of them to a name that is not in use."
            )
    found = {name: there[sources[name]] for name in wanted if name in sources}
    mismatched = {name: text for name, x in found.items() if (text := _difference(here[name], x))}
    values = {name: x for name, x in found.items() if name not in mismatched}
    missing = tuple(name for name in wanted if name not in found)
    report = LoadReport(path, tuple(values), missing, tuple(unused), mismatched)
    if not values:
        raise ValueError(f"{report} Pass another file, or rename= to turn its names into the model's.")
    layout.load_module_state({name: values[firsts[name]] for name in here if firsts[name] in values})
    layout.team.log(logging.WARNING if missing or mismatched else logging.INFO, "%s", report)
    return report


def _targets(
    there: Collection[str], here: Collection[str], rename: Callable[[str], str] | None
) -> dict[str, str | None]:
    """For each name in the file, the module's. An exact match comes first, since a layer may be `module`."""
    bare = {_unwrapped(name): name for name in here}
    targets = {}
    for source in there:
        name = source if rename is None else rename(_unwrapped(source))
        targets[source] = name if name in here else bare.get(_unwrapped(name))
    return targets


def _unwrapped(name: str) -> str:
    return _PARALLEL.sub("", _COMPILED.sub("", name))


def _same(one: Values, other: Values) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    first, second = read_stored((one, other))
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _difference(here: torch.Tensor, there: Values) -> str | None:
    """Whatever would make the copy fail half-way through a load, or drop a part of the values."""
    if there.is_meta or there.is_quantized or there.layout != here.layout:
        return "without plain values there"
    if (is_lazy(here) or here.shape == there.shape) and torch.can_cast(there.dtype, here.dtype):
        return None
    own = str(here.dtype) if is_lazy(here) else type_and_shape(here.dtype, here.shape)
    return f"{own} here but {type_and_shape(there.dtype, there.shape)} there"
