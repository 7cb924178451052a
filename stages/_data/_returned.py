"""What `__getitems__` returned, when that is not a list with one sample for each index.

Many a dataset returns the finished batch, for a `collate_fn` that only passes it on.
"""

from collections.abc import Sized
from typing import Any, NoReturn

import numpy as np
import torch

from ._columns import Column


class _NoSample:
    def __init__(self, message: str) -> None:
        self.message = message

    def __reduce__(self) -> NoReturn:
        raise TypeError(self.message)


class Returned(list[Any]):
    """A column of whole samples. Any cut or copy of it is a plain list, which has lost `result`."""

    def __init__(self, result: Any, count: int, dataset: str) -> None:
        self.result, self._dataset = result, dataset
        if isinstance(result, list | tuple | np.ndarray | torch.Tensor) and len(result) == count:
            super().__init__(result)
            return
        found = type(result).__name__ + (f" of {len(result):,}" if isinstance(result, Sized) else "")
        missing = _NoSample(
            f"{dataset}.__getitems__ returned a {found} for {count:,} indices, so its samples cannot be told "
            "apart. Return a list with one sample per index, or pass a collate_fn that takes this, with no "
            "transforms, store or joined reader"
        )
        super().__init__([missing] * count)

    def __reduce__(self) -> tuple[Any, ...]:
        return Returned, (self.result, len(self), self._dataset)


def checked_samples(column: Column) -> list[Any]:
    """A new list of the samples in a column of whole ones."""
    if _NoSample in set(map(type, column)):
        raise TypeError(next(row.message for row in column if type(row) is _NoSample))
    return list(column)
