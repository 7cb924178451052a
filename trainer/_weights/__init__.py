"""A model's parameters by name."""

from ._weights import Weights

__all__ = ["Weights"]
