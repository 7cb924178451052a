"""The numbers that this rank holds of a tensor."""

import torch


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, dense view of them: a DTensor's shard, or a sparse tensor's values."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # importing DTensor to ask would slow every start
        tensor = tensor.to_local()
    return tensor._values() if tensor.is_sparse else tensor
