"""`headrace train`.

_passes   what is measured on the data before training, and the split
_models   the built-in networks with their recipes, and users' own
_table    a table's columns as inputs: numbers, gaps and categories
_inputs   from stored samples to what the network takes
_targets  classification and regression
_run_dir  chooses the run folder, and records the experiment there
_run      joins these to a trainer, or to a tournament of them
"""

from ._inputs import Pictures, measure_pictures, saved_inputs
from ._models import BUILT_IN, find_recipe, layers_of
from ._run import train
from ._run_dir import read_record
from ._targets import check_output

__all__ = [
    "BUILT_IN",
    "Pictures",
    "check_output",
    "find_recipe",
    "layers_of",
    "measure_pictures",
    "read_record",
    "saved_inputs",
    "train",
]
