"""The work of `headrace train`.

- `_data`: the built-in digits, the split, and passes over the data
- `_inputs`: scales arrays and tables, by the means and deviations from `_scaling`
- `_pictures`: crops, augments and normalises images
- `_targets`: classification and regression
- `_models`: the built-in networks with their recipes, and users' own; `_resnet` is the largest
- `_run_dir`: chooses the run folder, and keeps one experiment out of another's
- `_trainers`: the ranks, data and tournament of `--trainers N`
- `_run`: joins these to a trainer
"""

from ._run import train

__all__ = ["train"]
