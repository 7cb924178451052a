"""The work of `headrace inspect`.

- `_summary`: the fields, the class counts and the chunks
- `_check`: reads every sample
- `_picture`: one augmented batch, as a PNG
- `_run`: opens the data, and calls these
"""

from ._run import inspect

__all__ = ["inspect"]
