"""The numbers that this rank holds of a tensor."""

import torch

from .._layouts._shards import local


def held_values(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, dense view of them: a DTensor's shard, or a sparse tensor's values."""
    tensor = local(tensor)
    return tensor._values() if tensor.is_sparse else tensor
