"""`headrace train`.

_passes   what is measured on the data before training, and the split
_models   the built-in networks with their recipes, and users' own
_inputs   from stored samples to what the network takes
_targets  classification and regression
_run_dir  chooses the run folder, and keeps one experiment out of another's
_run      joins these to a trainer, or to a tournament of them
"""

from ._inputs import Pictures
from ._models import find_recipe
from ._run import train

__all__ = ["Pictures", "find_recipe", "train"]
