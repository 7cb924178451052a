"""The work of `headrace convert`.

- `_run`: opens the data and copies it
- `_blocks`: reads it in order, a bounded piece at a time
- `_arrays`: the layout of one field's array, and its writing
- `_staging`: gives the store its name only once it is whole
"""

from ._run import convert

__all__ = ["convert"]
