"""Each branch of a `Branches` on ranks of its own.

_grids      which ranks have which branch, and freeing the others
_passes     running the branches: pieces out, results back
_exchange   the same for autograd, whose gradients travel the other way
_transport  tensors between ranks
_sums       gradients, each summed over the ranks that hold its weight
_layout     all this as the trainer's `Layout`
"""

from ._layout import SubGrids
from ._spread import spread_branches, spread_over

__all__ = ["SubGrids", "spread_branches", "spread_over"]
