"""Running transforms without a loader."""

from copy import deepcopy

import numpy as np

from headrace.stages._data._parcel import Parcel
from headrace.stages.transforms._chain import Chain

#: Added to a row's position to make its index, so that a message cannot pass by naming the wrong one.
FIRST_INDEX = 1000


def parcel_of(columns, *, batch_size=None, positions=None, epoch=0):
    count = len(next(iter(columns.values())))
    positions = np.arange(count) if positions is None else positions
    bounds = [*range(0, count, batch_size or count), count]
    sizes = np.diff(bounds).tolist()
    return Parcel(epoch, 0, bounds, sizes, [False] * len(sizes), positions, positions + FIRST_INDEX, columns)


def transformed(transforms, **columns):
    """The columns of one batch after `transforms`. The arguments are left as they were."""
    (batch,) = Chain(transforms, 0)(parcel_of(deepcopy(columns)))
    return batch.columns


def samples(transform, rows):
    return transformed([transform], samples=rows)["samples"]


def pixels(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(1, 256, shape).astype(dtype)
