"""Sources with no length, of which each rank has its own.

_source    cutting a stream into parcels, and the cursor that remembers its place
_drawing   taking samples and states from the user's iterable
_tally     adding up the ranks' shares of each batch, which tells them the end
"""

from ._drawing import is_stream
from ._source import StreamSource

__all__ = ["StreamSource", "is_stream"]
