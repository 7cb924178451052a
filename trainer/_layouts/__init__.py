"""How a model's weights lie on the ranks.

`_layout` (the interface, and the default: a whole copy on each rank), `_choice` (which one a model gets),
`_subgrids` (each branch on ranks of its own), `_sharded` (a shard of each weight on each rank,
with `_sharded_units`, `_sharded_passes` and `_sharded_values`)
"""

from ._choice import choose_layout, layout_as_found
from ._layout import Layout, Sums

__all__ = ["Layout", "Sums", "choose_layout", "layout_as_found"]
