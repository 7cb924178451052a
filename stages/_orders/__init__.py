"""Which sample stands at each position of an epoch. Saved states depend on these values.

_order      `Order`, and the two plain ones
_by_chunk   `ByChunk`
_by_length  `ByLength`
_weighted   `Weighted`
_given      the user's indices or function, and the meaning of a loader's `order` argument
"""

from ._by_chunk import ByChunk
from ._by_length import ByLength
from ._given import bind_order
from ._order import Order
from ._weighted import Weighted

__all__ = ["ByChunk", "ByLength", "Order", "Weighted", "bind_order"]
