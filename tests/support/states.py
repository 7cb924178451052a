"""Comparing state trees exactly: types, order and bits."""

from collections import deque

import numpy as np
import torch


def bits(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    return plain.unsqueeze(1).view(torch.uint8).tolist()


def described(value):
    """Plain data that is equal for two states only if they are the same."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        dense = value.to_dense() if value.is_sparse else value
        return kind, value.layout, value.dtype, value.shape, value.requires_grad, bits(dense)
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        extras = getattr(value, "_metadata", None), getattr(value, "default_factory", None)
        return kind, described(list(map(list, value.items()))), described(extras[0]), extras[1]
    if isinstance(value, list | tuple | deque):
        return kind, [described(item) for item in value], getattr(value, "maxlen", None)
    return kind, repr(value) if isinstance(value, float | complex) else value
