"""Fingerprints of samples, which tell whether two passes over a stream gave the same ones."""

import io
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

#: So many of a pass's first samples are compared.
COMPARED = 32
#: Fewer values, or fewer different pairs of neighbours, could agree by chance or as classes that take turns.
_FEWEST_VALUES, _FEWEST_PAIRS = 4, 8
_MOST_NUMBERS_IN_A_NAME = 16


class Print(NamedTuple):
    #: None for what cannot be pickled.
    digest: int | None
    #: Whether it is a string or a few whole numbers. Augmentation would hardly have changed those.
    is_name: bool


#: For each sample, those of its fields.
Prints = list[dict[str, Print]]


def prints_of(samples: Sequence[Any]) -> Prints:
    return [dict(_fields("sample", sample)) for sample in samples[:COMPARED]]


def are_same(passes: Sequence[Prints]) -> bool:
    """Whether all have samples, and the very same."""
    readable = (x.digest is not None for sample in passes[0] for x in sample.values())
    return bool(passes[0]) and all(readable) and are_equal(passes)


def are_equal(passes: Sequence[Prints]) -> bool:
    """Whether no difference shows."""
    return all(each == passes[0] for each in passes)


def telling_fields(passes: Sequence[Prints]) -> list[str]:
    """Those that agree in all, and vary too much for that to be chance."""
    return [name for name, agrees in _agreement(passes).items() if agrees and _varies(passes[0], name)]


def differing_fields(passes: Sequence[Prints]) -> set[str]:
    return {name for name, agrees in _agreement(passes).items() if not agrees}


def names_differ(passes: Sequence[Prints]) -> bool:
    """Whether they differ in what names a sample, and so in more than augmentation."""
    return any(all(x[name].is_name for x in passes[0] if name in x) for name in differing_fields(passes))


def _agreement(passes: Sequence[Prints]) -> dict[str, bool]:
    """Ranks' shares may differ in size, so only as many samples count as all have."""
    rows = list(zip(*passes, strict=False))
    names = rows[0][0] if rows else ()
    return {name: all(len({x.get(name) for x in row}) == 1 for row in rows) for name in names}


def _varies(prints: Prints, name: str) -> bool:
    values = [sample.get(name) for sample in prints]
    if len(set(values)) == len(values):
        return len(values) >= _FEWEST_VALUES
    return len(set(pairwise(values))) > max(_FEWEST_PAIRS, 2 * len(values) / 3)


def _fields(path: str, value: Any) -> Iterator[tuple[str, Print]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _fields(f"{path}[{key!r}]", item)
    elif isinstance(value, tuple) or (isinstance(value, list) and value and not isinstance(value[0], Number)):
        for place, item in enumerate(value):
            yield from _fields(f"{path}[{place}]", item)
    else:
        try:
            _Pickler(file := io.BytesIO()).dump(value)
            yield path, Print(zlib.crc32(file.getbuffer()), _is_name(value))
        except Exception:  # pickling runs the user's code, which may raise anything
            yield path, Print(None, False)


def _is_name(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        value = value.numel() <= _MOST_NUMBERS_IN_A_NAME and value.tolist()
        return value is not False and _is_name(value)
    if isinstance(value, np.ndarray | np.generic | list | int | float):
        numbers = np.asarray(value)
        few = numbers.size <= _MOST_NUMBERS_IN_A_NAME and numbers.dtype.kind in "iuf"
        return few and bool((numbers == numbers.round()).all())
    return isinstance(value, str)


class _Pickler(pickle.Pickler):
    """Its bytes depend on values alone, and not on addresses."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            flat = value.detach().to_dense().cpu().contiguous().view(-1)
            return bytes, (flat.view(torch.uint8).numpy().tobytes(),)
        return NotImplemented
