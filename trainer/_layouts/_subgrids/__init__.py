"""Each branch of a `Branches` on ranks of its own.

_exchange  tensors between ranks, with their gradients travelling the other way
_spread    which ranks have which branch, and running the branches there
_layout    all this as the trainer's `Layout`
"""

from ._layout import SubGrids
from ._spread import spread_branches, spread_over

__all__ = ["SubGrids", "spread_branches", "spread_over"]
