"""Hooks into training and evaluation."""

from typing import TYPE_CHECKING, Any

from ._context import Context

if TYPE_CHECKING:
    from .._loops._setup import Setup


class Callback:
    """Override the hooks that you need. They run on the caller's thread, in the order of `callbacks`."""

    def on_train_begin(self, context: Context) -> None:
        """A call of `train` has work to do. On a resume, `load_state_dict` has already run."""

    def on_train_end(self, context: Context) -> None:
        """A limit was reached or `stop` was called; the last save follows. Not after a signal or error."""

    def on_epoch_begin(self, context: Context) -> None:
        """Before an epoch's first batch. It does not run again when training goes on mid-epoch."""

    def on_epoch_end(self, context: Context) -> None:
        """After an epoch, its validation and its scheduler step. `context.epoch` counts this epoch."""

    def on_batch_begin(self, context: Context) -> None:
        """Before each batch, in every mode."""

    def on_backward_end(self, context: Context) -> None:
        """Before each optimizer step, when the gradients are complete."""

    def on_batch_end(self, context: Context) -> None:
        """After each batch in every mode, and after the optimizer step that it completes."""

    def on_evaluate_begin(self, context: Context) -> None:
        """Before a validation or an evaluation."""

    def on_evaluate_end(self, context: Context) -> None:
        """After a validation or an evaluation, with its result in `context.metrics`."""

    def _join_trainer(self, setup: "Setup") -> None:
        """A trainer has been made with this callback."""

    def _before_save(self, context: Context) -> None:
        """On all ranks, before a checkpoint is taken. Raising prevents it."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep of this callback: tensors, arrays, numbers and text, in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. Tensors arrive on the CPU."""
