"""Joining what the ranks made of their shares of a batch, in the order of its samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...stages._internal import Indices, map_tensors
from ...store._internal import group_of
from ._batches import Batches, Receipt


def everyones(batches: Batches, value: Any) -> list[Any]:
    """Each rank's `value`, on the host. A view is copied, or all that it views would be sent."""
    own = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value)
    return group_of(batches.core.ranks).meetings.meet("gathering a batch's results", own)


def gathered(batches: Batches, receipt: Receipt | None, value: Any) -> Any:
    """`value` for the whole batch. What has no row for each sample is joined rank by rank."""
    ranks, keys = batches.core.ranks.size, np.arange(0)
    if ranks == 1:
        parts, places = [value], [keys if receipt is None else np.arange(len(receipt.indices))]
    else:
        if receipt is not None:
            keys = receipt.indices if batches.in_order else np.arange(len(receipt.indices))
        parts, places = map(list, zip(*everyones(batches, (value, keys)), strict=True))
    order = np.argsort(np.concatenate(places), kind="stable")
    return _joined(parts, [len(x) for x in places], order, -(-batches.loader.batch_size // ranks))


def _joined(parts: list[Any], counts: list[int], order: Indices, share: int) -> Any:
    first: Any = parts[0]
    if isinstance(first, Mapping):
        fields = {key: _joined([x[key] for x in parts], counts, order, share) for key in first}
        return type(parts[0])(fields)
    if _is_structure(parts, counts):
        places = [_joined(list(x), counts, order, share) for x in zip(*parts, strict=True)]
        return type(first)(*places) if hasattr(first, "_fields") else type(first)(places)
    if isinstance(first, torch.Tensor):
        parts = [x if x.ndim else x[None] for x in parts]
        if len(order) and [len(x) for x in parts] != counts and all(_is_repeated(x, share) for x in parts):
            parts = [x[:1].expand(count) for x, count in zip(parts, counts, strict=True)]
    elif not isinstance(first, list | tuple | np.ndarray) or getattr(first, "ndim", 1) == 0:
        return None if all(x is None for x in parts) else parts
    if len(parts) == 1:
        return parts[0]
    by_sample = [len(x) for x in parts] == counts
    if isinstance(first, list | tuple) or len({x.shape[1:] for x in parts}) > 1:
        rows = [row for part in parts for row in part]
        return [rows[i] for i in order] if by_sample else rows
    whole: Any = torch.cat(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)
    return whole[order] if by_sample else whole


def _is_structure(parts: list[Any], counts: list[int]) -> bool:
    """Whether they are like `(logits, labels)`, as against a list with an item for each sample."""
    if not isinstance(parts[0], list | tuple) or len({len(x) for x in parts}) > 1:
        return False
    if isinstance(parts[0], tuple) or [len(x) for x in parts] != counts:
        return isinstance(parts[0], tuple) or all(isinstance(x, torch.Tensor) for x in parts[0])
    pairs = zip(parts, counts, strict=True)
    return all(getattr(x, "shape", ())[:1] == (count,) for part, count in pairs for x in part)


def _is_repeated(tensor: torch.Tensor, share: int) -> bool:
    """Whether it is `loss.repeat(per_device_batch_size)`, which stands for a value for each sample."""
    return tensor.shape == (share,) and bool(tensor.isclose(tensor[:1], 0, 0, equal_nan=True).all())
