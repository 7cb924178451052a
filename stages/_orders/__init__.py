"""Which sample stands at each position of an epoch. Saved states depend on these values.

_order     `Order`, and the meaning of a loader's `order` argument
_policies  `ByChunk`, `ByLength` and `Weighted`
"""

from ._order import Order, bind_order
from ._policies import ByChunk, ByLength, Weighted

__all__ = ["ByChunk", "ByLength", "Order", "Weighted", "bind_order"]
