"""A trainer's state, and the run folder that it is saved to and resumed from."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..stages._loader import Loader
from ..store._checkpoints import CheckpointFolder
from ._callback import Callback
from ._callback_state import stateful_callbacks
from ._checkpoint import Checkpoint, distributed_folder
from ._context import Context
from ._course import Course
from ._lock import locked
from ._model import Model
from ._model_state import (
    ModelState,
    capture_model,
    recipe_differences,
    restore_optimizer,
    restore_weights,
    setting_differences,
    weight_differences,
)
from ._random_state import capture_random_state, derived_seed, restore_random_state, seed_torch
from ._team import Team

logger = logging.getLogger("headrace.trainer")

_DIFFERENCES_SHOWN = 5


class Run:
    """The courses of a trainer's models. Without a folder, nothing is saved or restored."""

    def __init__(
        self,
        folder: Path | None,
        callbacks: Sequence[Callback],
        device: torch.device,
        team: Team,
        *,
        seed: int,
        accumulate: int,
    ) -> None:
        self.folder = folder
        self._device = device
        self._team = team
        self._settings = {"seed": seed, "accumulate": accumulate}
        self._callbacks = stateful_callbacks(callbacks)
        self._schedules = [each for each in callbacks if isinstance(each, Checkpoint)] or [Checkpoint()]
        self._distributed = distributed_folder(self._schedules)
        self._courses: dict[tuple[str, torch.nn.Module], Course] = {}
        self._checkpoints: CheckpointFolder | None = None
        self._held = False
        #: The newest checkpoint when the lock was last held; None if a save was left under way.
        self._newest_seen: list[Path] | None = None
        self._saved_at = 0.0
        self._train_calls = 0
        # What the checkpoint that was found holds, for as long as nothing newer is in memory.
        self._source: Path | None = None
        self._saved_models: dict[str, ModelState] = {}
        self._saved_settings: dict[str, Any] = {}
        self._saved_callbacks: dict[str, Any] = {}
        self._saved_random_state: dict[str, Any] | None = None
        self._saved_train_calls = 0
        self._saved_step = 0
        #: This rank's own buffers of each model.
        self._saved_buffers: dict[str, dict[str, torch.Tensor]] = {}

    def describe(self) -> dict[str, Any]:
        """What the ranks must have in common."""
        return {
            "run_dir": self.folder and str(self.folder),
            **self._settings,
            "the list of callbacks with state": list(self._callbacks),
            "Checkpoint's (steps, epochs, keep)": [(x._steps, x._epochs, x._keep) for x in self._schedules],
            "whether checkpoints are distributed": self._distributed is not None,
        }

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the folder, and on leaving wait for the last save. A callback may enter this again."""
        if self.folder is None or self._held:
            yield
            return
        folder = self.folder
        with ExitStack() as stack:
            self._team.by_leader("locking the run folder", lambda: self._lock(folder, stack))
            checkpoints = self._open(folder)
            self._held, self._saved_at, self._newest_seen = True, time.monotonic(), None
            stack.callback(setattr, self, "_held", False)
            if self._team.several:
                # Not after an error: the other ranks may never finish the save, and the job must end.
                yield
                self._finish_saving(checkpoints)
            else:
                stack.callback(self._finish_saving, checkpoints)
                yield

    def course_to_evaluate(self, model: Model) -> Course:
        """The model's course. The first time, its weights come from the checkpoint, if there is one."""
        unsaved = not self._knows(model) and model.name not in self._saved_models
        if self._source is not None and unsaved and self._team.leads:
            logger.warning("%s has no model named %r, so it keeps its weights.", self._source, model.name)
        return self._course(model)

    def course_to_train(self, model: Model, loader: Loader) -> Course:
        """The model's course. The first time, all its state comes from the checkpoint, if there is one."""
        if self._source is not None:
            self._refuse_if_different(list(self._training_differences(model, loader)))
        course = self._course(model)
        if saved := self._saved_models.pop(model.name, None):
            restore_optimizer(model, saved)
        course.context.model, course.in_training = model, True
        return course

    def prepare_random_state(self) -> bool:
        """Seed or restore the generators for a call of `train`, and tell whether they were restored.

        A script that is run again repeats its finished calls and whatever it draws between them. So the saved
        state is put back in each call up to the one that saved it.
        """
        self._train_calls += 1
        seed, rank = self._settings["seed"], self._team.ranks.rank
        if self._train_calls <= self._saved_train_calls:
            if self._saved_random_state is not None:
                restore_random_state(self._saved_random_state, self._device)
            else:  # the checkpoint is of another number of ranks
                seed_torch(derived_seed(seed, rank, self._saved_step), self._device)
            return True
        if self._train_calls == 1:
            seed_torch(derived_seed(seed, rank), self._device)
        return False

    def begin_training(self, model: Model) -> None:
        """Note that memory is about to move on from the checkpoint."""
        self._saved_random_state, self._saved_train_calls = None, 0
        model._holds = None

    def due_after_step(self, context: Context) -> bool:
        if self.folder is None:
            return False
        waited = time.monotonic() - self._saved_at
        return any(schedule._due_after_step(context.step, waited) for schedule in self._schedules)

    def due_after_epoch(self, context: Context) -> bool:
        return any(schedule._due_after_epoch(context.epoch) for schedule in self._schedules)

    def save(self) -> None:
        """Snapshot every model now, and write in the background."""
        if self._checkpoints is None:
            return
        # Models that this launch has not trained yet are carried over as they were found.
        models, buffers = dict(self._saved_models), dict(self._saved_buffers)
        for course in self._courses.values():
            if course.in_training:
                course.context._metrics.complete()
                models[course.model.name] = capture_model(course.model, course.state_dict())
                if not self._team.leads:
                    buffers[course.model.name] = course.buffers.state_dict()
        self._checkpoints.save(
            sum(model.leading["course"]["step"] for model in models.values()),
            replicated={"models": {name: model.replicated for name, model in models.items()}},
            leading={
                "models": {name: model.leading for name, model in models.items()},
                "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
                "settings": self._settings,
                "train_calls": self._train_calls,
            },
            local={"random": capture_random_state(self._device), **({"buffers": buffers} if buffers else {})},
        )
        self._saved_at = time.monotonic()

    def save_last(self, course: Course) -> None:
        if self._checkpoints is not None:
            self._checkpoints.wait()  # this save keeps no interval, so following another closely is no fault
        self.save()
        self._note_held_weights(course)

    def _lock(self, folder: Path, stack: ExitStack) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(folder))
        if self._checkpoints is None or self._newest_seen is None:
            return
        if (newest := _newest(self._checkpoints)) and newest != self._newest_seen:
            raise RuntimeError(
                f"Another trainer has saved {newest[0]} since this one last ran, and going on would "
                "overwrite its work. Make a new Trainer, which resumes from there."
            )

    def _open(self, folder: Path) -> CheckpointFolder:
        if self._checkpoints is None:
            ranks, local = self._team.ranks, self._distributed
            checkpoints = CheckpointFolder(
                folder / "checkpoints" if local is None else local / f"rank-{ranks.rank}",
                keep=max(schedule._keep for schedule in self._schedules),
                ranks=ranks,
                distributed=local is not None,
            )
            self._load(checkpoints)
            self._checkpoints = checkpoints
        return self._checkpoints

    def _finish_saving(self, checkpoints: CheckpointFolder) -> None:
        checkpoints.wait()
        self._newest_seen = _newest(checkpoints) if self._team.leads else None

    def _load(self, checkpoints: CheckpointFolder) -> None:
        found = checkpoints.load_newest()
        if found is None:
            return
        self._source = found.path
        self._saved_models = {
            name: ModelState(found.replicated["models"][name], leading)
            for name, leading in found.leading["models"].items()
        }
        self._saved_settings = found.leading["settings"]
        self._saved_train_calls = found.leading["train_calls"]
        self._saved_random_state = None if found.local is None else found.local["random"]
        self._saved_buffers = {} if found.local is None else found.local.get("buffers", {})
        self._saved_step = sum(each.leading["course"]["step"] for each in self._saved_models.values())
        self._saved_callbacks = dict.fromkeys(found.leading["callbacks"])
        for name in self._callbacks.keys() & self._saved_callbacks.keys():
            self._callbacks[name].load_state_dict(found.leading["callbacks"][name])

    def _knows(self, model: Model) -> bool:
        return (model.name, model.module) in self._courses

    def _course(self, model: Model) -> Course:
        model._move_to(self._device)
        if not self._knows(model):
            self._courses[model.name, model.module] = self._new_course(model)
        return self._courses[model.name, model.module]

    def _new_course(self, model: Model) -> Course:
        if self.folder is not None and any(name == model.name for name, _ in self._courses):
            raise ValueError(
                f"This trainer already has another module under the name {model.name!r}, and checkpoints "
                "tell models apart by name. Pass each Model its own name=."
            )
        course = Course(model)
        if saved := self._saved_models.get(model.name):
            self._refuse_if_different(list(weight_differences(model, saved)))
            course.load_state_dict(saved.leading["course"])
            course.buffers.load_state_dict(self._saved_buffers.get(model.name, {}), saved.leading["buffers"])
            if model._holds != (self.folder, course.context.step):
                restore_weights(model, saved)
                self._note_held_weights(course)
            if self._team.leads:
                logger.info("Restored %r at step %d from %s.", model.name, course.context.step, self._source)
        return course

    def _note_held_weights(self, course: Course) -> None:
        if self.folder is not None:
            course.model._holds = (self.folder, course.context.step)

    def _training_differences(self, model: Model, loader: Loader) -> Iterator[str]:
        if saved := self._saved_models.get(model.name):
            yield from weight_differences(model, saved)
            yield from recipe_differences(model, saved)
            yield from _loader_differences(loader, saved.leading["course"]["position"])
        elif not any(course.in_training for course in self._courses.values()):
            yield f"the model is named {model.name!r} here but the checkpoint has {list(self._saved_models)}"
        yield from setting_differences(self._settings, self._saved_settings)
        for name in sorted(self._callbacks.keys() - self._saved_callbacks.keys()):
            yield f"the callback {name} has no state in the checkpoint"
        for name in sorted(self._saved_callbacks.keys() - self._callbacks.keys()):
            yield f"the callback {name!r} is only in the checkpoint"

    def _refuse_if_different(self, differences: list[str]) -> None:
        if not differences:
            return
        shown = "; ".join(differences[:_DIFFERENCES_SHOWN])
        if len(differences) > _DIFFERENCES_SHOWN:
            shown += f"; and {len(differences) - _DIFFERENCES_SHOWN} more"
        raise ValueError(
            f"Cannot resume from {self._source}, which is of a different run: {shown}. "
            "Undo the change to go on with that run, or choose another run folder to start a new one."
        )


def _loader_differences(loader: Loader, position: dict[str, Any] | None) -> Iterator[str]:
    try:
        if position is not None:
            loader.load_state_dict(position)
    except ValueError as error:
        yield f"the training loader differs ({str(error).rstrip('.')})"


def _newest(checkpoints: CheckpointFolder) -> list[Path]:
    """The newest checkpoint, if there is one."""
    return sorted(checkpoints.path.glob("*.zarr"))[-1:]
