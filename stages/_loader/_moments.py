"""The mean and deviation of each channel, in one pass over all ranks."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ...store._internal import as_ranks, group_of
from .._data._columns import Array, type_name
from .._fetching._stores import StoreSetting
from .._views._view import as_reader, fields_of
from ._loader import Loader
from ._options import RanksSetting

_VALUES_PER_BATCH = 2**20


@dataclass(frozen=True)
class Moments:
    """One value per channel, ready for `Normalize(mean, std)`."""

    mean: tuple[float, ...]
    #: The population's deviation; 1 for a channel that is constant, so that it can divide.
    std: tuple[float, ...]
    #: How many values were not NaN.
    count: tuple[int, ...]


class _Sums(NamedTuple):
    known: Array
    mean: Array
    #: Of the squared distances from the mean, which unlike plain squares lose nothing to a large mean.
    squares: Array

    def plus(self, other: "_Sums") -> "_Sums":
        if len(self.known) != len(other.known):
            raise ValueError(
                f"samples have {len(self.known)} and {len(other.known)} channels along the axis, so channels "
                "have no statistics of their own. Choose another axis, or axis=None for the whole field."
            )
        count, gap = self.known + other.known, other.mean - self.mean
        share = other.known / np.maximum(count, 1)
        return _Sums(
            count, self.mean + gap * share, self.squares + other.squares + gap**2 * self.known * share
        )


def moments(
    reader: Any,
    field: str = "samples",
    *,
    axis: int | None = 0,
    store: StoreSetting = "auto",
    ranks: RanksSetting = None,
) -> Moments:
    """The mean and deviation of each channel of a field, ignoring NaN. All ranks call it, and share the work.

    Args:
        axis: The channels' axis within a sample. With None, the whole field is one channel.
        store: Give the loaders' `DataStore`, and what this reads is not read again.
    """
    reader, ranks = as_reader(reader), as_ranks(ranks)

    def summed(batch: dict[str, Any]) -> dict[str, Any]:
        if field not in batch:
            raise KeyError(f"there is no field {field!r}; the fields are {', '.join(batch)}")
        rows = batch[field]
        parts = [rows] if isinstance(rows, np.ndarray) else [np.asarray(row)[None] for row in rows]
        return {"sums": reduce(_Sums.plus, (_sums(field, part, axis) for part in parts))}

    summed.thread_safe = True  # type: ignore[attr-defined]
    size = _batch_size(reader, field) * ranks.size
    with Loader(reader, size, shuffle=False, transforms=[summed], store=store, ranks=ranks) as loader:
        own = None
        for batch in (batch for batch in loader if len(batch.indices)):
            own = batch["sums"] if own is None else own.plus(batch["sums"])
    count, mean, squares = reduce(
        _Sums.plus, filter(None, group_of(ranks).meetings.meet("summing moments", own))
    )
    if len(bad := np.flatnonzero((count == 0) | ~np.isfinite(squares))):
        found = "an infinite value" if count[bad[0]] else "nothing but NaN"
        raise ValueError(f"channel {bad[0]} of {field!r} holds {found}, so it has no mean; leave it out")
    # Rounding hides the order of the sums, so that any number of ranks normalises alike.
    mean, std = (x.astype(np.float32).astype(np.float64) for x in (mean, np.sqrt(squares / count)))
    return Moments(tuple(mean.tolist()), tuple(np.where(std > 0, std, 1).tolist()), tuple(count.tolist()))


def _batch_size(reader: Any, field: str) -> int:
    described = (fields_of(reader) or {}).get(field)
    if described is None or None in described.shape:
        return 16
    return int(np.clip(_VALUES_PER_BATCH // max(1, np.prod(described.shape)), 1, 4096))


def _sums(field: str, rows: Array, axis: int | None) -> _Sums:
    axes = rows.ndim - 1
    if rows.dtype.kind not in "biuf":
        raise TypeError(f"the field {field!r} holds {type_name(rows.dtype)}, which has no mean")
    if axis is None or not axes:
        values = rows.reshape(1, -1)
    elif -axes <= axis < axes:
        values = np.moveaxis(rows, axis % axes + 1, 0).reshape(rows.shape[axis % axes + 1], -1)
    else:
        raise ValueError(
            f"axis={axis} is not an axis of {field!r}, whose samples have the shape {rows.shape[1:]}"
        )
    values = values.astype(np.float64)
    known = ~np.isnan(values)
    count = known.sum(1)
    if not values.size:
        return _Sums(count, np.zeros(len(count)), np.zeros(len(count)))
    with np.errstate(invalid="ignore"):
        # Counted from one of the values, so that a constant channel has exactly no spread.
        origin = np.nan_to_num(values[np.arange(len(values)), known.argmax(1)])
        values -= origin[:, None]
        mean = values.sum(1, where=known) / np.maximum(count, 1)
        return _Sums(count, origin + mean, np.square(values - mean[:, None]).sum(1, where=known))
