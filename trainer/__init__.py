"""Training and exact evaluation over loaders, with checkpoints that resume bit for bit.

What users call:   `_trainer`, with `_arguments` and `_description`; `_model`; `_slice` and `_branches`
A model's parts:   `_weights/`, `initializers`, `_optimizers` and `_schedulers` (several as one),
                   `_exporting/`
Callbacks:         `_callback`, `_context`, `_hooks` (which they define), `_checkpoint` (when to save),
                   `_callbacks/` (the built-in ones), `_tournament/`
What runs:         `_loops/` (start at `_training`), `_metrics/`, `_predictions/`, `_signals`
On many ranks:     `_parallel/` (votes and gradients), `_layouts/` (who holds which weight)
The run folder:    `_resuming/` (what is kept), `_watching/` (what is shown), `_json_lines`
Small and shared:  `_checks`, `_eval_mode`, `_random_state`
"""

from . import initializers
from ._callbacks import ClipGradients, EarlyStopping, KeepBest, StopOnNonFinite, TensorBoard
from ._layouts._branches import Branches
from ._layouts._slice import Slice
from ._metrics._evaluation_module import Evaluation
from ._metrics._values import Mean
from ._model._model import Model
from ._resuming._checkpoint import Checkpoint
from ._state._callback import Callback
from ._state._context import Context
from ._tournament import Tournament
from ._trainer import Trainer

__all__ = [
    "Branches",
    "Callback",
    "Checkpoint",
    "ClipGradients",
    "Context",
    "EarlyStopping",
    "Evaluation",
    "KeepBest",
    "Mean",
    "Model",
    "Slice",
    "StopOnNonFinite",
    "TensorBoard",
    "Tournament",
    "Trainer",
    "initializers",
]
