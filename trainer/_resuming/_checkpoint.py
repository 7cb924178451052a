"""When to save."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...pipeline._internal import whole_number
from .._checks import optional_count, optional_seconds
from .._state._callback import Callback

#: An epoch may take days.
_SECONDS = 1800.0


class Checkpoint(Callback):
    """Says when the trainer saves; with no interval, after each epoch and each half hour.

    Wherever it stands among the callbacks, the save comes after the others. Training also saves at its end.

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
        if not isinstance(distributed, str | os.PathLike | None):
            raise TypeError(
                f"distributed={distributed!r} is not a folder. Pass a path on each host's own disk."
            )
        has_interval = (steps, epochs, seconds) != (None, None, None)
        self._steps = optional_count("steps", steps, 1)
        self._epochs = optional_count("epochs", epochs, 1) if has_interval else 1
        self._seconds = optional_seconds(seconds) if has_interval else _SECONDS
        self._keep = whole_number("keep", keep, 1)
        self._distributed = None if distributed is None else Path(distributed).expanduser().resolve()

    def _join_trainer(self, run_dir: Path | None, callbacks: Sequence[Callback]) -> None:
        if run_dir is None:
            raise ValueError(
                "A Checkpoint was given but no run_dir, so nothing could be saved. Pass run_dir."
            )


class Schedule:
    """All of a trainer's `Checkpoint`s as one."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        checkpoints = [each for each in callbacks if isinstance(each, Checkpoint)] or [Checkpoint()]
        self._steps = sorted({each._steps for each in checkpoints if each._steps})
        self._epochs = sorted({each._epochs for each in checkpoints if each._epochs})
        self._seconds = min(math.inf if each._seconds is None else each._seconds for each in checkpoints)
        self.keep = max(each._keep for each in checkpoints)
        self.distributed, *others = dict.fromkeys(each._distributed for each in checkpoints)
        if others:
            raise ValueError(
                f"One Checkpoint has distributed={self.distributed} and another {others[0]}, but a run keeps "
                "its checkpoints in one place. Give all the same."
            )

    def describe(self) -> dict[str, Any]:
        """What the ranks must have in common."""
        return {
            "Checkpoint's (steps, epochs, keep)": (self._steps, self._epochs, self.keep),
            "whether checkpoints are distributed": self.distributed is not None,
        }

    def due_after_step(self, step: int, seconds_since_save: float) -> bool:
        return seconds_since_save >= self._seconds or any(step % every == 0 for every in self._steps)

    def due_after_epoch(self, epoch: int) -> bool:
        return any(epoch % every == 0 for every in self._epochs)
