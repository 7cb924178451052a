"""What an earlier launch left: its checkpoint, whether that is of this run, and the calls it had made."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ...stages import Loader
from ...stages._internal import core_of, datasets_beneath, earlier_readings, fields_of
from ...store._internal import Saved
from .._model._model import ModelCore
from .._state._callback import Callback
from .._state._course import Course
from .._state._settings import Settings
from .._team._random_state import derived_seed, restore_random_state, seed_torch
from ._data_marks import Marks, data_differences
from ._model_state import ModelState, module_differences, setting_differences

_DIFFERENCES_SHOWN = 5

#: Each call that has returned, by its place and arguments, with an evaluation's result.
Returned = dict[str, dict[str, float] | None]


class Found:
    """What the checkpoint holds. A model leaves `models` once all its state is in memory."""

    def __init__(self, saved: Saved, loaders: Iterable[Loader]) -> None:
        self.path = saved.path
        self.models = {
            name: ModelState(saved.replicated["models"][name], leading)
            for name, leading in saved.leading["models"].items()
        }
        #: This rank's own buffers of each model.
        self.buffers: dict[str, dict[str, torch.Tensor]] = (saved.local or {}).get("buffers", {})
        self.precision: str | None = saved.leading.get("precision")
        self._settings: dict[str, Any] = saved.leading["settings"]
        self._callbacks: dict[str, Any] = saved.leading["callbacks"]
        self._random_state = None if saved.local is None else saved.local["random"]
        #: How to read today's data as the version that saved did, where that differs.
        self.rereading = ""
        notes = [note for loader in loaders for note in _earlier_readings(loader)]
        if notes and not any(model.script for model in self.models.values()):
            self.rereading = f"Version 0.1 saved it, and read this data otherwise: {few(sorted(set(notes)))}."
        self._step = sum(each.leading["course"]["step"] for each in self.models.values())

    def restore_course(self, course: Course) -> None:
        name = course.model.name
        leading = self.models[name].leading
        course.load_state_dict(leading["course"])
        course.buffers.load_state_dict(self.buffers.get(name, {}), leading["buffers"])

    def restore_callbacks(self, callbacks: Mapping[str, Callback]) -> None:
        for name, callback in callbacks.items():
            if name in self._callbacks:
                # A copy, since the callback may change it before it is restored again.
                callback.load_state_dict(copy.deepcopy(self._callbacks[name]))

    def release_callbacks(self) -> None:
        self._callbacks = dict.fromkeys(self._callbacks)

    def restore_random_state(self, settings: Settings) -> None:
        device, rank = settings.device, settings.team.ranks.rank
        if self._random_state is not None:
            restore_random_state(self._random_state, device)
        else:  # the checkpoint is of another number of ranks
            seed_torch(derived_seed(settings.model_seed, rank, self._step), device)

    def model_differences(self, core: ModelCore, loader: Loader, data: Marks | None) -> Iterator[str]:
        saved = self.models[core.parts.name]
        yield from module_differences(core, saved)
        yield from setting_differences(core.parts.recipe(), saved.leading["recipe"])
        try:
            if (position := saved.leading["course"]["position"]) is not None:
                core_of(loader).move(position)
        except ValueError as error:
            # The caller gives the remedy for other settings.
            fault = str(error).partition(". Resuming ")[0].removeprefix("the state is from another loader: ")
            yield f"the training loader differs ({fault.rstrip('.')})"
        else:
            yield from data_differences(data or {}, saved.leading.get("data") or {})

    def trainer_differences(
        self, settings: Mapping[str, Any], callbacks: Mapping[str, Callback]
    ) -> Iterator[str]:
        yield from setting_differences(settings, self._settings)
        for name in sorted(callbacks.keys() - self._callbacks.keys()):
            yield f"the callback {name} has no state in the checkpoint"
        for name in sorted(self._callbacks.keys() - callbacks.keys()):
            yield f"the callback {name!r} is only in the checkpoint"

    def refuse(self, differences: Iterable[str]) -> None:
        """Raise, unless there are none."""
        if listed := list(differences):
            message = (
                f"Cannot resume from {self.path}, which is of a different run: {few(listed)}. "
                "Undo the change to go on with that run, or choose another run folder to start a new one."
            )
            raise ValueError(f"{message} {self.rereading}".strip())


def _earlier_readings(loader: Loader) -> Iterator[str]:
    core = core_of(loader)
    for reader in (core.reader, *datasets_beneath(core.reader)):
        yield from earlier_readings(reader)
    fields = fields_of(core.reader)  # A user's reader does not say whether it has masks.
    if fields is None or any(len(x.shape) > 1 for name, x in fields.items() if name != "samples"):
        moving = [x for x in core.options.batching.transforms if getattr(x, "moves_alike", False)]
        if names := ", ".join(dict.fromkeys(type(x).__name__ for x in moving)):
            yield f"fields='samples' in {names} leaves any masks unmoved, as version 0.1 did"


def few(differences: list[str]) -> str:
    more = len(differences) - _DIFFERENCES_SHOWN
    return "; ".join(differences[:_DIFFERENCES_SHOWN]) + (f"; and {more} more" if more > 0 else "")


class Calls:
    """The calls of `train` and `evaluate` that the script itself has made, and not its callbacks.

    A call is recorded when it returns. So a checkpoint lists those before the one that saved it, and a call
    that is tried again after an error keeps its place.
    """

    def __init__(self) -> None:
        self.record: Returned = {}
        self._earlier: Mapping[str, dict[str, float] | None] = {}
        self._trainings = self._evaluations = 0

    def follow(self, earlier: Returned) -> None:
        """Compare the coming calls with those of an earlier launch."""
        self._earlier = earlier

    def name_training(self, arguments: str) -> str:
        """A name for the call of `train` that is under way, which it has in each launch."""
        return f"{self._trainings + 1} train({arguments})"

    def repeats_training(self, arguments: str) -> bool:
        return self.name_training(arguments) in self._earlier

    def earlier_result(self, arguments: str) -> dict[str, float] | None:
        """What the evaluation that comes next returned in the earlier launch, if that made it too."""
        result = self._earlier.get(self._evaluation(arguments))
        return None if result is None else dict(result)

    def trained(self, arguments: str) -> None:
        if not self.repeats_training(arguments):
            self._earlier = {}
        self.record[self.name_training(arguments)] = None
        self._trainings, self._evaluations = self._trainings + 1, 0

    def evaluated(self, arguments: str, result: dict[str, float]) -> None:
        self.record[self._evaluation(arguments)] = dict(result)
        self._evaluations += 1

    def _evaluation(self, arguments: str) -> str:
        return f"{self._trainings}.{self._evaluations + 1} evaluate({arguments})"
