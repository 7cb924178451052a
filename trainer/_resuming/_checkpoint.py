"""When to save."""

import os
from collections.abc import Sequence
from pathlib import Path

from .._checks import check_count, check_seconds
from .._state._callback import Callback


class Checkpoint(Callback):
    """Says when the trainer saves; with no interval, after each epoch. Pass it among the `callbacks`.

    Wherever it stands among them, the save comes after the others have run. Training also saves at its end.

    Args:
        steps: Save at each multiple of this many optimizer steps.
        epochs: Save at each multiple of this many epochs.
        seconds: Save at the first step that ends this long after the last save.
        keep: How many of the newest checkpoints stay on disk.
        distributed: A folder on each host's own disk. Each rank saves to its own subfolder there instead of
            the run folder, and only the same number of ranks on the same hosts can resume.
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        seconds: float | None = None,
        keep: int = 3,
        distributed: str | os.PathLike[str] | None = None,
    ) -> None:
        for name, count in (("steps", steps), ("epochs", epochs)):
            if count is not None:
                check_count(name, count, least=1)
        if seconds is not None:
            check_seconds(seconds)
        check_count("keep", keep, least=1)
        if not isinstance(distributed, str | os.PathLike | None):
            raise TypeError(
                f"distributed={distributed!r} is not a folder. Pass a path on each host's own disk."
            )
        self._distributed = None if distributed is None else Path(distributed).expanduser().resolve()
        self._steps = steps
        self._epochs = 1 if steps is None and epochs is None and seconds is None else epochs
        self._seconds = seconds
        self._keep = keep

    def _due_after_step(self, step: int, seconds_since_save: float) -> bool:
        by_steps = self._steps is not None and step % self._steps == 0
        return by_steps or (self._seconds is not None and seconds_since_save >= self._seconds)

    def _due_after_epoch(self, epoch: int) -> bool:
        return self._epochs is not None and epoch % self._epochs == 0


def distributed_folder(schedules: Sequence[Checkpoint]) -> Path | None:
    first, *others = dict.fromkeys(schedule._distributed for schedule in schedules)
    if others:
        raise ValueError(
            f"One Checkpoint has distributed={first} and another {others[0]}, but a run keeps its "
            "checkpoints in one place. Give all the same."
        )
    return first
