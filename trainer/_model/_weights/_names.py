"""Finding weights by name and by pattern."""

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase

import torch

from ._tensors import some


def first_names(module: torch.nn.Module) -> dict[str, str]:
    """For each name of a parameter, the one that `named_parameters` gives it. Tied ones have several."""
    firsts: dict[int, str] = {}
    named = module.named_parameters(remove_duplicate=False)
    return {name: firsts.setdefault(id(parameter), name) for name, parameter in named}


def matches(patterns: Collection[str], names: Collection[str]) -> list[str]:
    """The names that fit a shell pattern, or lie in a submodule that does. Each pattern must match."""
    found: set[str] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{pattern!r} is not a pattern. Pass text such as 'encoder.*' or '*.bias'.")
        own = {x for x in names if x == pattern or fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}.*")}
        if not own:
            raise ValueError(f"{pattern!r} matches no weight, so it would do nothing. {hint(pattern, names)}")
        found |= own
    return [name for name in names if name in found]


def hint(mistyped: object, names: Collection[str]) -> str:
    if near := difflib.get_close_matches(str(mistyped), names):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"The names are: {some(names)}."
