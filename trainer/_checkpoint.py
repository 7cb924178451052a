"""When to save."""

from ._callback import Callback
from ._checks import check_count, check_seconds


class Checkpoint(Callback):
    """Says when the trainer saves; with no interval, after each epoch. Pass it among the `callbacks`.

    Wherever it stands among them, the save comes after the others have run. Training also saves at its end.

    Args:
        steps: Save at each multiple of this many optimizer steps.
        epochs: Save at each multiple of this many epochs.
        seconds: Save at the first step that ends this long after the last save.
        keep: How many of the newest checkpoints stay on disk.
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        seconds: float | None = None,
        keep: int = 3,
    ) -> None:
        for name, count in (("steps", steps), ("epochs", epochs)):
            if count is not None:
                check_count(name, count, least=1)
        if seconds is not None:
            check_seconds(seconds)
        check_count("keep", keep, least=1)
        self._steps = steps
        self._epochs = 1 if steps is None and epochs is None and seconds is None else epochs
        self._seconds = seconds
        self._keep = keep

    def _due_after_step(self, step: int, seconds_since_save: float) -> bool:
        by_steps = self._steps is not None and step % self._steps == 0
        return by_steps or (self._seconds is not None and seconds_since_save >= self._seconds)

    def _due_after_epoch(self, epoch: int) -> bool:
        return self._epochs is not None and epoch % self._epochs == 0
