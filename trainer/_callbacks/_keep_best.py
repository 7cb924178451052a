"""Keeping the checkpoints with the best validations.

Each holds its own score, so the folder is the only state. A list in the ordinary checkpoints would be out of
date after a kill, and name checkpoints that better ones have replaced.
"""

import logging
import math
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ...pipeline._internal import whole_number
from ...store._internal import (
    CheckpointFolder,
    Damage,
    Entry,
    checkpoint_names,
    local_part,
    read_stored_part,
    waiting,
)
from .._model._model import Model
from .._resuming._run_state import RunState, run_of
from .._state._callback import Callback
from .._state._context import Context
from ._built_in import Direction, Follower, course_of, folder_name

logger = logging.getLogger("headrace.trainer")

_ASIDE = ".saving"


class KeepBest(Follower):
    """Keeps the checkpoints of each model's best validations in `run_dir/best/MODEL/METRIC/`.

    Args:
        metric: The validation's value to rank by. NaN and infinity are never kept; of equals, the earlier is.
        keep: How many stay on disk.
        direction: Whether `"min"` or `"max"` is best. It may be left out for `loss` and `accuracy` only.
    """

    def __init__(self, metric: str = "loss", *, keep: int = 1, direction: Direction | None = None) -> None:
        super().__init__(metric, direction)
        self._keep = whole_number("keep", keep, 1)
        self._run_dir: Path | None = None

    def path(self, model: Model) -> Path:
        """The model's best checkpoint so far, also of earlier launches, for `model.weights.load`."""
        folder = self._folder(model)
        if not (scores := self._scores(folder)):
            raise FileNotFoundError(
                f"{folder} holds no checkpoint, since no validation of {model.name!r} has given a finite "
                f"{self._metric!r}. Train it first."
            )
        return self._ranked(scores)[0].path

    def on_train_begin(self, context: Context) -> None:
        super().on_train_begin(context)
        if context.step == 0:
            folder, team = self._folder(context.model), run_of(context).settings.team
            team.by_leader("setting earlier checkpoints aside", lambda: _set_aside(folder))

    def _join_trainer(self, run_dir: Path | None, callbacks: Sequence[Callback]) -> None:
        self._run_dir = run_dir
        if run_dir is None:
            raise ValueError("KeepBest was given but no run_dir, so nothing could be kept. Pass run_dir.")
        if sum(isinstance(x, KeepBest) and x._metric == self._metric for x in callbacks) > 1:
            raise ValueError(
                f"Two KeepBest follow {self._metric!r}, and would remove each other's checkpoints. Pass one."
            )

    def _on_validation(self, context: Context, value: float) -> None:
        run = run_of(context)
        self._run_dir = run.folder.path  # several trainers may have been given this callback
        folder, team = self._folder(context.model), run.settings.team
        deserving = team.by_leader("ranking a validation", lambda: self._deserves_place(folder, value))
        if deserving and run.may_save(course_of(context).context):
            self._save(run, folder, value)
        team.by_leader("removing the worse checkpoints", lambda: self._remove_worse(folder))

    def _deserves_place(self, folder: Path, value: float) -> bool:
        rivals = sum(self._cost(score) <= self._cost(value) for score in self._scores(folder).values())
        return math.isfinite(value) and rivals < self._keep

    @waiting("checkpoints")
    def _save(self, run: RunState, folder: Path, value: float) -> None:
        """Write it aside: a resumed run may be behind the folder's latest, and a save there would refuse."""
        team, aside = run.settings.team, folder / _ASIDE
        step, trees = run.capture()
        trees["local"]["score"] = value  # the smallest part, so that ranking reads little
        team.by_leader("clearing a cut-off save", lambda: checkpoint_names.discard(aside))
        checkpoints = CheckpointFolder(aside, keep=None, ranks=team.ranks)
        checkpoints.save(step, **trees)
        checkpoints.wait()
        team.by_leader("keeping a checkpoint", lambda: self._admit(aside, folder, value))

    def _admit(self, aside: Path, folder: Path, value: float) -> None:
        [new] = checkpoint_names.complete(aside)
        # A resumed run comes by the same step again.
        same_step = [score for entry, score in self._scores(folder).items() if entry.step == new.step]
        if all(self._cost(value) < self._cost(score) for score in same_step):
            checkpoint_names.prepare(folder)
            new.path.rename(checkpoint_names.partial_path(folder, new.step))
            checkpoint_names.publish(folder, new.step)
            checkpoint_names.prune(folder, new.step, keep=None)

    def _remove_worse(self, folder: Path) -> None:
        checkpoint_names.remove(folder, self._ranked(self._scores(folder))[self._keep :])
        # What a kill has left would otherwise stay until a better validation, which may never come.
        checkpoint_names.clear_leftovers(folder)
        checkpoint_names.discard(folder / _ASIDE)

    def _ranked(self, scores: dict[Entry, float]) -> list[Entry]:
        return sorted(scores, key=lambda entry: (self._cost(scores[entry]), entry.step))

    def _scores(self, folder: Path) -> dict[Entry, float]:
        scores = {}
        for entry in checkpoint_names.complete(folder):
            try:
                scores[entry] = read_stored_part(entry.path / local_part(0), entry.step).decode()["score"]
            except (Damage, KeyError) as error:
                reason = error if isinstance(error, Damage) else "it has no score"
                logger.warning("%s is not ranked among the best: %s. Move or remove it.", entry.path, reason)
        return scores

    def _folder(self, model: Model) -> Path:
        if self._run_dir is None:
            raise RuntimeError("This KeepBest has no run folder yet. Pass it among a Trainer's callbacks.")
        return self._run_dir / "best" / folder_name(model.name) / folder_name(self._metric)


def _set_aside(folder: Path) -> None:
    """No checkpoint shows that they are of this experiment, so they must not pass for its best."""
    if checkpoint_names.complete(folder):
        names = (folder.with_name(f"{folder.name}+earlier-{number}") for number in count(1))
        folder.rename(aside := next(name for name in names if not name.exists()))
        logger.warning("Training starts from step 0, so an earlier launch's best are moved to %s.", aside)
