"""A trainer's state: saving it, and taking it back at the right call of a script that is run again.

A checkpoint already holds the effect of all that the script did before the call that saved it. So the earlier
calls of `train` are skipped, and the first one that is not puts back whatever the script has changed since.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...store._internal import Encoded, Saved, read_stored, waiting
from .._model._model import Model, ModelCore, model_core
from .._state._callback import Hooks
from .._state._context import Context, record_of
from .._state._course import Course, Limits
from .._state._settings import Settings
from .._team._random_state import capture_random_state, derived_seed, seed_torch
from ._data_marks import Marks, marks_of
from ._finite import FiniteCheck
from ._found import Calls, Found, few
from ._model_state import (
    ModelState,
    capture_model,
    module_differences,
    state_so_far,
)
from ._optimizing import resume_optimizer
from ._run_folder import RunFolder
from ._script import Script


class RunState:
    """The courses of a trainer's models. Without a folder, nothing is saved or restored."""

    def __init__(self, settings: Settings, hooks: Hooks, folder: RunFolder, *, in_tournament: bool) -> None:
        self.settings = settings
        self.hooks = hooks
        self.folder = folder
        self.calls = Calls()
        self.finite = FiniteCheck(settings, hooks.callbacks, folder.wait, rescued=in_tournament)
        self._team = settings.team
        self._scripts: dict[str, Script] = {}
        #: The settings that a resumed run must share with its checkpoint.
        self._fixed = {"seed": settings.seed, "accumulate": settings.accumulate}
        #: The training loader, until its data has been looked at.
        self._unmarked = None if folder.path is None else settings.loaders.get("train")
        self._data: Marks | None = None
        self._callbacks = hooks.stateful()
        self._courses: dict[tuple[str, torch.nn.Module], Course] = {}
        self._found: Found | None = None
        #: Whether any call of `train` has not been skipped.
        self._started = False
        #: The models whose latest call of `train` was skipped.
        self._skipped: dict[str, Model] = {}
        #: The models that were evaluated as in the earlier launch, before any call of `train`.
        self._evaluated_again: set[str] = set()

    def describe(self) -> dict[str, Any]:
        """What the ranks must have in common."""
        return {
            "run_dir": self.folder.path and str(self.folder.path),
            **self.folder.schedule.describe(),
            **self._fixed,
            "validate_every": self.settings.validate_every,
            "StopOnNonFinite's each_step": self.finite.each_step,
            "the list of callbacks with state": list(self._callbacks),
        }

    def held(self) -> AbstractContextManager[None]:
        return self.folder.held(self._take)

    @property
    def courses(self) -> list[Course]:
        return list(self._courses.values())

    def course_of(self, model: Model) -> Course | None:
        return self._courses.get((model.name, model.module))

    @property
    def is_new(self) -> bool:
        """Whether nothing has been trained, in this launch or in one that left a checkpoint."""
        return self._found is None and not self._started

    @property
    def catching_up(self) -> bool:
        """Whether the script is still behind the checkpoint."""
        return bool(self._skipped) and not self._started

    def resumes(self, model: Model) -> bool:
        """Whether the checkpoint has this model, and its training has not gone on from there yet."""
        return self._found is not None and model.name in self._found.models

    def skip_training(self, model: Model, limits: Limits, arguments: str) -> Course | None:
        """If the checkpoint is beyond this call of `train`, give the model its weights and its course."""
        self._mark_data()
        self._note(model)
        found = self._found
        if found is None or model.name not in found.models:
            return None
        core, course = self._take_up(model), Course(model, self)
        found.restore_course(course)
        repeated = self.folder.held_by_script and self.calls.repeats_training(arguments)
        if not (repeated or limits.passed(course)):
            return None
        if repeated and any(module_differences(core, found.models[model.name])):
            # The script may be about to change the module's shape, as it did before.
            message = "%r does not fit %s yet, so it keeps its weights."
            self._team.log(logging.WARNING, message, model.name, found.path)
        else:
            self._course(model, again=True)
        level = logging.INFO if limits.counted_out(course.context) else logging.WARNING
        self._team.log(
            level,
            "train(%s) is skipped, since an earlier launch went on from it to step %d. "
            "To train from there, pass other limits.",
            arguments,
            course.context.step,
        )
        self._skipped[model.name], core.holds = model, None
        core.is_ahead = limits.passed(course) or not limits.counted_out(course.context)
        core.parts.enter_train_mode()
        core.parts.note_optimizer_has_stepped()
        if not self._started:
            found.restore_random_state(self.settings)
        return course

    def repeated_result(self, model: Model, arguments: str) -> dict[str, float] | None:
        """The result of an evaluation that follows a skipped call, whose weights are gone."""
        result = self.calls.earlier_result(arguments) if self.folder.held_by_script else None
        if result is None or self.catching_up:
            return result
        # A script that only evaluates begins like this too, and it wants the checkpoint's result.
        self._evaluated_again.add(model.name)
        return None

    def course_to_evaluate(self, model: Model, mode: str) -> Course:
        """The model's course. The first time, its weights come from the checkpoint, if there is one."""
        found, core = self._found, model_core(model)
        if self.course_of(model) is None:
            self._note(model)
        if found and model.name not in found.models and self.course_of(model) is None:
            message = "%s has no model named %r, so it keeps its weights."
            self._team.log(logging.WARNING, message, found.path, model.name)
        held = core.holds
        course = self._course(model)
        if found and model.name in found.models and not self.catching_up:
            self._name_changes(model, found.models[model.name], mode)
        if core.holds != held and core.weights.repeat_loads(self.folder.path):
            self._evaluated_again.add(model.name)  # training still resumes from the checkpoint's weights
        return course

    def course_to_train(self, model: Model) -> Course:
        """The model's course. The first time, all its state comes from the checkpoint, if there is one."""
        if self._found is not None:
            self._resume(self._found, self._skipped | {model.name: model})
        course = self._course(model)
        course.context.model, course.in_training, model_core(model).is_ahead = model, True, False
        return course

    def prepare_random_state(self) -> bool:
        """Seed or restore the generators at the first call not skipped; True if they were restored."""
        if self._started:
            return False
        self._started = True
        if self._found is None:
            seed_torch(derived_seed(self.settings.model_seed, self._team.ranks.rank), self.settings.device)
            return False
        self._found.restore_random_state(self.settings)
        self._found.release_callbacks()
        return True

    def check_saveable(self, model: Model) -> None:
        """Raise now what the first save would raise about a value that it cannot hold."""

        def encode() -> None:
            Encoded("model", state_so_far(model_core(model)))
            for name, callback in self._callbacks.items():
                Encoded(f"{name}.state_dict()", callback.state_dict())

        if self.folder.path is not None:
            self._team.by_leader("checking that the state can be saved", encode)

    def save(self, context: Context) -> None:
        """Snapshot every model now, and write in the background."""
        if self.may_save(context) and self.folder.path is not None:
            with waiting("checkpoints"):
                step, trees = self.capture()
                self.folder.save(step, **trees)

    def may_save(self, context: Context) -> bool:
        """All ranks ask before each checkpoint, which holds every model."""
        self.hooks.before_save(context)
        return self.finite.allows_save(context, [course.model for course in self.courses])

    def capture(self) -> tuple[int, dict[str, Any]]:
        """The step that names a checkpoint taken now, and its three trees. All ranks call this together."""
        # Models that this launch has not trained yet are carried over as they were found. They are read
        # here, since a save may remove their checkpoint.
        found = self._found
        carried, buffers = (found.models, dict(found.buffers)) if found else ({}, {})
        models = {name: x._replace(replicated=read_stored(x.replicated)) for name, x in carried.items()}
        for course in self._courses.values():
            if course.in_training:
                course.record.metrics.roll_back()
                core = model_core(course.model)
                script = self._scripts[course.model.name].state_dict(course.model)
                models[course.model.name] = capture_model(core, course.state_dict(), self._data, script)
                if not self._team.leads:
                    buffers[course.model.name] = course.buffers.state_dict()
        return sum(model.leading["course"]["step"] for model in models.values()), {
            "replicated": {"models": {name: model.replicated for name, model in models.items()}},
            "leading": {
                "models": {name: model.leading for name, model in models.items()},
                "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
                "settings": self._fixed,
                "precision": self.settings.precision.name,
                "calls": self.calls.record,
            },
            "local": {"random": capture_random_state(self.settings.device)}
            | ({"buffers": buffers} if buffers else {}),
        }

    def _note(self, model: Model) -> None:
        if self.folder.path is not None:
            if model.name not in self._scripts:
                self._scripts[model.name] = Script(model, self.settings.loaders, self.hooks.callbacks)
            self._scripts[model.name].note(model)

    def _mark_data(self) -> None:
        """At each launch's first call of `train`, since a script may change its arrays between calls."""
        loader, self._unmarked = self._unmarked, None
        if loader is not None:
            own = marks_of(loader) if self._team.leads else None
            self._data = self._team.from_leader(own, "looking at the training data")

    def _take(self, saved: Saved) -> None:
        try:
            found, calls = Found(saved, self.settings.loaders.values()), dict(saved.leading["calls"])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(
                f"{saved.path} was not written by a Trainer ({error!r:.80}), so the run cannot resume from "
                "it. Move it out of its folder, or choose another run folder."
            ) from error
        found.restore_callbacks(self._callbacks)
        self.calls.follow(calls)
        self._found = found
        if found.rereading:
            self._team.log(logging.WARNING, "%s holds a run. %s", self.folder.path, found.rereading)

    def _resume(self, found: Found, models: dict[str, Model]) -> None:
        found.refuse(self._differences(found, models))
        if not self._started and found.precision not in (None, self.settings.precision.name):
            message = "The run was saved with precision=%r, and goes on with %r."
            self._team.log(logging.WARNING, message, found.precision, self.settings.precision.name)
        repeated = self._skipped.keys() | self._evaluated_again
        if repeated and not self._started:
            found.restore_callbacks(self._callbacks)
        for name, model in models.items():
            if saved := found.models.get(name):
                course = self._course(model, again=name in repeated)
                core, script = model_core(model), self._scripts[name]
                resume_optimizer(core, found, script, after_skips=name in self._skipped)
                self._name_changes(model, saved)
                core.is_ahead = False
                course.context.model, course.in_training = model, True
                del found.models[name]
        self._skipped, self._evaluated_again = {}, set()

    def _name_changes(self, model: Model, saved: ModelState, mode: str | None = None) -> None:
        if changed := self._scripts[model.name].news(saved.script, mode):
            message = "The script has changed since %r was saved, and goes on as it is now: %s."
            self._team.log(logging.WARNING, message, model.name, few(changed))

    def _differences(self, found: Found, models: dict[str, Model]) -> Iterator[str]:
        saved = [model for name, model in models.items() if name in found.models]
        for model in saved:
            yield from found.model_differences(model_core(model), self.settings.loaders["train"], self._data)
        if not saved and not any(course.in_training for course in self._courses.values()):
            [name] = models
            yield f"the model is named {name!r} here but the checkpoint has {list(found.models)}"
        yield from found.trainer_differences(self._fixed, self._callbacks)

    def _take_up(self, model: Model) -> ModelCore:
        core = model_core(model)
        core.take_up(self._team, self.settings.device, self.settings.model_seed)
        return core

    def _course(self, model: Model, *, again: bool = False) -> Course:
        """With `again`, the saved weights are restored even if they have been before."""
        self._take_up(model)
        key = model.name, model.module
        taken = key not in self._courses and any(name == model.name for name, _ in self._courses)
        if taken and self.folder.path is not None:
            raise ValueError(
                f"This trainer already has another module under the name {model.name!r}, and checkpoints "
                "tell models apart by name. Pass each Model its own name=."
            )
        if again or key not in self._courses:
            self._courses[key] = self._new_course(model, again=again)
        return self._courses[key]

    def _new_course(self, model: Model, *, again: bool) -> Course:
        found, core, course = self._found, model_core(model), Course(model, self)
        if found is None or (saved := found.models.get(model.name)) is None:
            return course
        found.refuse(module_differences(core, saved))
        found.restore_course(course)
        step = course.context.step
        if again or core.holds != (self.folder.path, step):
            core.layout.load_module_state(saved.module_state)
            self.note_held_weights(course)
        self._team.log(logging.INFO, "Restored %r at step %d from %s.", model.name, step, found.path)
        return course

    def note_held_weights(self, course: Course) -> None:
        if self.folder.path is not None:
            model_core(course.model).holds = (self.folder.path, course.context.step)


def run_of(context: Context) -> RunState:
    """That of the trainer which has handed this context to a callback."""
    run = record_of(context).run
    assert isinstance(run, RunState)
    return run
