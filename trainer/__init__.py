"""Training and exact evaluation over loaders, with checkpoints that resume where they stopped.

Each part imports only from those below it:

_trainer                    `Trainer`, which wires the others together
_adapters/                  `adapt`, for Lightning, Accelerate and Hugging Face's Trainer
_callbacks/, _tournament/   the built-in callbacks
_loops/                     the passes over a loader; the training loop is in `_training`
_resuming/                  checkpoints, and taking a run up again
_reporting/                 logs and progress
_state/                     where training stands: settings, `Context`, `Callback` and a model's course
_model/                     `Model`, its weights and its export
_layouts/                   where weights and gradients lie on the ranks
_metrics/, initializers     exact means; first values for weights
_team/                      the ranks agreeing and stopping
_checks                     checks on what users pass
"""

from . import initializers
from ._adapters import adapt
from ._callbacks import ClipGradients, EarlyStopping, KeepBest, TensorBoard
from ._layouts._branches import Branches
from ._layouts._slice import Slice
from ._metrics._evaluation_module import Evaluation
from ._metrics._values import Mean
from ._model._model import Model
from ._resuming._checkpoint import Checkpoint
from ._resuming._finite import StopOnNonFinite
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
    "adapt",
    "initializers",
]
