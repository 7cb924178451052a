"""A user's function of one sample."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch

from .._data._columns import stack
from .._data._global_random import seed_globals
from .._data._parcel import Parcel
from .._data._random import Draws
from ._functions import name_of, refuse_coroutine, returned_fields, snapshot
from ._transform import check_row_count


class PerSample:
    """Call `fn(sample, rng)` for each sample, and batch the dicts that it returns.

    `sample` is a dict of the sample's fields, which `fn` may change in place. `rng` is a NumPy `Generator`
    keyed by the seed, the epoch and the sample's position, so ranks and threads change no draw.
    """

    def __init__(self, fn: Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"PerSample was given {fn!r}. Give it a function: fn(sample, rng) -> sample.")
        refuse_coroutine(fn, f"PerSample's function {name_of(fn)}")
        self.fn = fn

    def __repr__(self) -> str:
        return f"PerSample({name_of(self.fn)})"

    def _run(self, batch: Parcel, draws: Draws, seeds: Sequence[Sequence[int]]) -> None:
        """Replace the columns of a one-batch parcel. `seeds`, if any, are for the global generators."""
        columns = {name: column for name, column in batch.columns.items() if _has_rows(column)}
        for name, column in columns.items():
            check_row_count(batch, name, column)
        results: list[Mapping[str, Any]] = []
        for row, rng in enumerate(draws.generators()):
            if seeds:
                seed_globals(seeds[row])
            try:
                sample = {name: deepcopy(column[row]) for name, column in columns.items()}
                result = returned_fields(self.fn(sample, rng), "sample")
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


def _has_rows(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0)
