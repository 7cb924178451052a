"""An order, and how a loader's `order` argument becomes one."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from ...store._internal import grouped
from .._data._columns import Array, Indices
from .._data._permutation import Permutation
from .._data._random import Purpose, derive_key
from .._data._reader import checked_indices
from ._timeline import Stages, Timeline

#: A function's first epoch is checked whole when the loader is made, up to this many steps.
_STEPS_CHECKED = 1000

At: TypeAlias = Callable[[int, Indices], Indices]


class Order(NamedTuple):
    #: The positions in an epoch.
    size: int
    #: What a loader's state calls this order, so that resuming with another is noticed.
    name: str
    #: A pure function from an epoch and positions in it to indices.
    at: At
    #: Gives the `at` for a run's timeline, if that depends on it.
    along: Callable[[Timeline], At] | None = None
    #: A mixture's weights, as they were given.
    stages: Stages = ()
    #: What the log says of it.
    note: str = ""
    #: Whether it can be had only in batches of the size that it was made for.
    fixes_batch_size: bool = False


class Policy(ABC):
    """An order as the user describes it, before there is a loader."""

    @abstractmethod
    def _bind(self, reader: Any, batch_size: int, seed: int) -> Order: ...


def bind_order(order: Any, reader: Any, batch_size: int, seed: int, *, shuffle: bool) -> Order:
    if len(reader) == 0:
        raise ValueError("the reader has no samples, so there is nothing to load")
    if order is None and shuffle:
        return shuffled(len(reader), seed)
    if order is None:
        return Order(len(reader), "sequential", lambda epoch, positions: positions.copy())
    if isinstance(order, Policy):
        return order._bind(reader, batch_size, seed)
    if isinstance(order, Sequence | np.ndarray | torch.Tensor) and not isinstance(order, str):
        return _listed(checked_indices(order, len(reader)).copy())
    if callable(order) and not isinstance(order, type):
        return _computed(order, len(reader), batch_size, seed)
    raise TypeError(
        f"order is {order!r}. It must be Weighted(...), Mixture(...), ByLength(...), ByChunk(), a list of "
        "indices, or a function of (seed, epoch, step) that returns the indices of that global batch."
    )


def shuffled(size: int, seed: int) -> Order:
    def at(epoch: int, positions: Indices) -> Indices:
        return Permutation(size, derive_key(Purpose.SHUFFLE, seed, epoch))(positions)

    return Order(size, "shuffled", at)


def _listed(indices: Indices) -> Order:
    if not len(indices):
        raise ValueError("order is an empty list of indices, so there is nothing to load")
    name = f"the {len(indices)} indices {fingerprint(indices)}"
    return Order(len(indices), name, lambda epoch, positions: indices[positions])


def _computed(function: Callable[[int, int, int], Any], samples: int, batch_size: int, seed: int) -> Order:
    size = len(function) if hasattr(function, "__len__") else samples
    if size < 1:
        raise ValueError("the order's length is 0, so there is nothing to load")

    def batch(epoch: int, step: int) -> Indices:
        where = f"for epoch {epoch}, step {step}"
        returned = function(seed, epoch, step)
        try:
            indices = checked_indices(returned, samples)
        except (IndexError, TypeError) as error:
            raise type(error)(f"the order is wrong {where}: {error}") from None
        needed = min(batch_size, size - step * batch_size)
        if len(indices) not in (needed, batch_size):
            raise ValueError(
                f"the order returned {len(indices):,} indices {where}, and that global batch has {needed:,}"
            )
        return indices.copy()

    steps = -(-size // batch_size)
    first, *_ = [batch(0, step) for step in [*range(min(steps, _STEPS_CHECKED)), steps - 1]]
    if not np.array_equal(first, batch(0, 0)):
        raise ValueError(
            "the order gave two different batches for the same seed, epoch and step, so ranks and "
            "resumed runs would differ. Use numpy.random.default_rng([seed, epoch, step])."
        )
    name = f"a function of {size} samples that begins with {fingerprint(first)}"
    return Order(size, name, in_runs(batch_size, batch), fixes_batch_size=True)


def in_runs(length: int, run: Callable[[int, int], Indices]) -> At:
    """The `at` of an order that is made `length` positions at a time, by `run(epoch, number)`."""

    def at(epoch: int, positions: Indices) -> Indices:
        indices = np.empty_like(positions)
        for number, rows in grouped(positions // length):
            indices[rows] = run(epoch, number)[positions[rows] % length]
        return indices

    return at


def one_number_each(name: str, given: ArrayLike, thing: str = "sample") -> Array:
    """One finite number that is not negative for each thing, as a float64 copy."""
    values = np.asarray(given)
    if values.ndim != 1 or values.dtype.kind not in "biuf" or not len(values):
        raise ValueError(f"{name} must be one number per {thing}, not {values.dtype} of shape {values.shape}")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(f"{name}[{bad[0]}] is {values[bad[0]]}; none may be negative, infinite or NaN")
    return values.astype(np.float64)


def fingerprint(values: Array) -> str:
    """Tells a resumed run, or another rank, that an order has changed. Last bits of floats do not count."""
    return f"{zlib.crc32(values.astype('<f4' if values.dtype.kind == 'f' else '<i8').data):08x}"
