"""Sources with no length, of which each rank has its own.

_supply    a loader's first stages over a stream, and its cursor
_drawing   taking samples and states from the user's iterable
_tally     adding up the ranks' shares of each batch, which tells them the end
"""

from ._drawing import is_stream
from ._supply import StreamSupply

__all__ = ["StreamSupply", "is_stream"]
