"""The user's own transforms: a plain function of a batch, or one of a sample."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from ...pipeline._internal import stop_if_unwanted
from .._data._columns import snapshot, stack
from .._data._global_random import Seeder
from .._data._images import pictures_to_arrays
from .._data._parcel import Parcel
from .._data._random import Draws, Words
from ._transform import check_row_count


class PerSample:
    """Call `fn(sample, rng)` for each sample, and batch the dicts that it returns.

    `sample` is a dict of the sample's fields, which `fn` may change in place. `rng` is a NumPy `Generator`
    keyed by the seed, the epoch and the sample's position, so ranks and threads change no draw.
    Calls overlap no others, unless `fn` has the attribute `thread_safe = True`.
    """

    def __init__(self, fn: Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"PerSample was given {fn!r}. Give it a function: fn(sample, rng) -> sample.")
        refuse_coroutine(fn, f"PerSample's function {name_of(fn)}")
        self.fn = fn

    def __repr__(self) -> str:
        return f"PerSample({name_of(self.fn)})"

    def _run(self, batch: Parcel, draws: Draws, seed: Seeder | None, keys: Words) -> None:
        """Replace the columns of a one-batch parcel. `keys`, one for each row, are for `seed`."""
        columns = {name: column for name, column in batch.columns.items() if has_rows(column)}
        for name, column in columns.items():
            check_row_count(batch, name, column)
        results: list[Mapping[str, Any]] = []
        for row, rng in enumerate(draws.generators()):
            stop_if_unwanted()
            if seed:
                seed(keys[row:])
            try:
                sample = {name: deepcopy(column[row]) for name, column in columns.items()}
                result = _returned_fields(self.fn(sample, rng), "sample")
                results.append({name: snapshot(value) for name, value in result.items()})
                if results[-1].keys() != results[0].keys():
                    raise ValueError(
                        f"the function returned the fields {list(results[-1])}, but {list(results[0])} for "
                        f"sample {batch.indices[0]}, so they make no batch. Return the same fields each time."
                    )
            except Exception as error:
                error.add_note(f"in sample {batch.indices[row]}")
                raise
        others = {name: value for name, value in batch.columns.items() if name not in columns}
        batch.columns = {name: stack([result[name] for result in results]) for name in results[0]}
        batch.columns |= {name: value for name, value in others.items() if name not in results[0]}


class PerBatch:
    """Holds a plain function from a loader's list, so that it runs as a `PerSample` does."""

    def __init__(self, fn: Callable[[dict[str, Any]], Any]) -> None:
        self.fn = fn

    def _run(self, batch: Parcel, draws: Draws, seed: Seeder | None, keys: Words) -> None:
        if seed:
            seed(keys)
        given = {name: pictures_to_arrays(column) for name, column in batch.columns.items()}
        try:
            returned = self.fn(dict(given))
        except (TypeError, AttributeError) as error:
            if "'dict'" in str(error):
                error.add_note(
                    f"The function is given one batch, as a dict with the fields {list(given)}. "
                    "If it takes one image, put it in torchvision's Compose."
                )
            raise
        result = _returned_fields(returned, "batch")
        batch.columns = {name: adopt(value, given.get(name)) for name, value in result.items()}


def name_of(function: object) -> str:
    """The name of a function, or of an object's class."""
    return str(getattr(function, "__name__", type(function).__name__))


def refuse_coroutine(function: object, where: str) -> None:
    """Raise if calling `function` would only make a coroutine."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        raise TypeError(
            f"{where} is async, but transforms run on threads and nothing would await it. "
            "Use a plain def, or pass it to the loader in stages=[Stage(...)]."
        )


def adopt(value: Any, given: Any) -> Any:
    """`value` as a column of the parcel's own. What is not rows, such as a lone number, stays as it is."""
    if value is given and isinstance(value, np.ndarray):
        return value
    return stack(value) if isinstance(value, list) else snapshot(value)


def _returned_fields(result: object, unit: str) -> Mapping[str, Any]:
    """`result`, if it is a mapping as the function of a batch or of a sample must return."""
    if not isinstance(result, Mapping):
        what = "None" if result is None else f"a value of type {type(result).__name__}"
        raise TypeError(
            f"the function returned {what}, so the {unit} is lost. Return the {unit}: a dict of its fields."
        )
    return result


def has_rows(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0)
