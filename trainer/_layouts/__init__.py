"""How a model's weights lie on the ranks.

`_layout` (the interface, and the default: a whole copy on each rank), `_choice` (which one a model gets)
"""

from ._choice import choose_layout
from ._layout import Layout, Sums

__all__ = ["Layout", "Sums", "choose_layout"]
