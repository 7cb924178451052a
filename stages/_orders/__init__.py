"""Which sample stands at each position of an epoch. Saved states depend on these values.

_timeline      where each step begins, when resumes have changed the batch size
_order         `Order`, and the meaning of a loader's `order` argument
_policies      `ByChunk`, `ByLength` and `Weighted`
_interleaving  which part of a mixture stands where
_mixture       `Mixture`
"""

from ._mixture import Mixture, resumed_stages
from ._order import Order, bind_order
from ._policies import ByChunk, ByLength, Weighted
from ._timeline import Leg, Timeline

__all__ = [
    "ByChunk",
    "ByLength",
    "Leg",
    "Mixture",
    "Order",
    "Timeline",
    "Weighted",
    "bind_order",
    "resumed_stages",
]
