"""A model's parameters by name.

What users hold:   `_weights` (all of them), `_group` (some), `_weight` (one)
What they do:      `_initialization`, `_freezing`, `_reconciling`, `_reassigning` (to another optimizer),
                   `_loading` and `_files` (from a save)
Shared:            `_names` (patterns, ties and hints), `_tensors` (checking users' values)
"""

from ._initialization import Initializer
from ._weights import Weights

__all__ = ["Initializer", "Weights"]
