"""The built-in callbacks, one to a file.

_early_stopping  `EarlyStopping`
_keep_best       `KeepBest`
_clip_gradients  `ClipGradients`
_tensorboard     `TensorBoard`, with `_event_file`
_built_in        what they share
"""

from ._clip_gradients import ClipGradients
from ._early_stopping import EarlyStopping
from ._keep_best import KeepBest
from ._tensorboard import TensorBoard

__all__ = ["ClipGradients", "EarlyStopping", "KeepBest", "TensorBoard"]
