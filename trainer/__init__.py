"""Training and exact evaluation over loaders, with checkpoints that resume bit for bit.

What users write:   `_model`, `_values` (`Mean`), `_callback`, `_context`, `_checkpoint` (when to save)
Its parts:          `_weights/`, `initializers`, `_optimizers` and `_schedulers` (several as one), `_slice`,
                    `_branches` (a module per piece, on ranks of its own if asked), `_evaluation_module`
What runs it:       `_trainer` (the entry points), `_training` (the loop), `_descent` (one batch's updates),
                    `_window` (one step's gradient), `_forward`, `_evaluation`, `_precision`, `_setup`,
                    `_limits`, `_signals`, `_batches` (giving up on a stuck reader), `_arguments`, `_checks`
The numbers:        `_objective` (scaled terms and L2), `_metrics` (exact means), `_missing` (why NaN),
                    `_tallies` and `_tally_state` (other metrics), `_rank_mean`
Predictions:        `_prediction`, `_prediction_rows` (into the reader's order), `_prediction_folder`
On many ranks:      `_team` (votes and meetings), `_layouts/` (who holds which weight), `_replicas` (equal
                    copies), `_gradients` (their sum), `_buckets`, `_carriers` (MPI or torch.distributed),
                    `_process_groups`, `_shared_metrics`, `_tournament/` (several trainers)
What is kept:       `_run` (saving and resuming), `_run_folder`, `_lock`, `_found` (the checkpoint to resume),
                    `_calls` (what a rerun repeats), `_course` (one model's place), `_model_state`,
                    `_callback_state`, `_random_state`, `_data_marks` (which data it was), `_own_files`
Ready to use:       `_callbacks/`; `_export`, with `_onnx` and `_eval_mode`
What is shown:      `_reporter`, `_logs` (the run folder's JSON lines), `_progress` (the terminal),
                    `_watching/` (stages.jsonl, status.json and the trace),
                    `_description`
"""

from . import initializers
from ._branches import Branches
from ._callback import Callback
from ._callbacks import ClipGradients, EarlyStopping, KeepBest, StopOnNonFinite, TensorBoard
from ._checkpoint import Checkpoint
from ._context import Context
from ._evaluation_module import Evaluation
from ._model import Model
from ._slice import Slice
from ._tournament import Tournament
from ._trainer import Trainer
from ._values import Mean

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
