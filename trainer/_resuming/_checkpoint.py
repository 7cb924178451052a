"""When to save."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
        self._interval = _Interval(
            optional_count("steps", steps, 1),
            optional_count("epochs", epochs, 1) if has_interval else 1,
            optional_seconds(seconds) if has_interval else _SECONDS,
            whole_number("keep", keep, 1),
            None if distributed is None else Path(distributed).expanduser().resolve(),
        )

    def _join_trainer(self, run_dir: Path | None, callbacks: Sequence[Callback]) -> None:
        if run_dir is None:
            raise ValueError(
                "A Checkpoint was given but no run_dir, so nothing could be saved. Pass run_dir."
            )


class _Interval(NamedTuple):
    """The inside of a `Checkpoint`."""

    steps: int | None
    epochs: int | None
    seconds: float | None
    keep: int
    distributed: Path | None

    def ends_at(self, step: int, seconds_since_save: float) -> bool:
        by_steps = self.steps is not None and step % self.steps == 0
        return by_steps or (self.seconds is not None and seconds_since_save >= self.seconds)


class Schedule:
    """All of a trainer's `Checkpoint`s as one."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        checkpoints = [each for each in callbacks if isinstance(each, Checkpoint)] or [Checkpoint()]
        self._intervals = [each._interval for each in checkpoints]
        self.keep = max(each.keep for each in self._intervals)
        self.distributed, *others = dict.fromkeys(each.distributed for each in self._intervals)
        if others:
            raise ValueError(
                f"One Checkpoint has distributed={self.distributed} and another {others[0]}, but a run keeps "
                "its checkpoints in one place. Give all the same."
            )

    def describe(self) -> dict[str, Any]:
        """What the ranks must have in common."""
        return {
            "Checkpoint's (steps, epochs, keep)": [(x.steps, x.epochs, x.keep) for x in self._intervals],
            "whether checkpoints are distributed": self.distributed is not None,
        }

    def due_after_step(self, step: int, seconds_since_save: float) -> bool:
        return any(each.ends_at(step, seconds_since_save) for each in self._intervals)

    def due_after_epoch(self, epoch: int) -> bool:
        return any(each.epochs is not None and epoch % each.epochs == 0 for each in self._intervals)
