"""Taking up a schedule that the script has changed, as if it had been the run's from its first step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._layouts._parts import Parts
from .._layouts._schedulers import Schedulers, advance, each_scheduler
from ._facts import Facts, changes
from ._model_state import ModelState
from ._script import PROGRESS, schedule_facts

#: What torch's schedulers set in an optimizer's groups, and what those that cycle the momentum set too.
_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_MOMENTA = ("momentum", "betas", "base_momentum", "max_momentum")


def schedule_changes(parts: Parts, here: Facts, saved: ModelState) -> list[str]:
    """The checkpoint must have the same kinds of scheduler."""
    there = saved.script.get("schedule")
    if there is None:  # only of torch's schedulers is it known which part of their state is a setting
        pairs = _with_states(parts, saved)
        known = [state if type(each).__module__.startswith("torch.") else {} for each, state in pairs]
        there = {label: x for label, x in schedule_facts(known).items() if not _is_function(label)}
    return list(changes(here, there))


def obstacle(parts: Parts, saved: ModelState) -> str | None:
    """Why the rates that a changed schedule would have reached cannot be worked out, if they cannot."""
    course, pairs = saved.leading["course"], _with_states(parts, saved)
    if any(isinstance(each, ReduceLROnPlateau) for each, _ in pairs):
        return None if len(pairs) == 1 else "its rates have followed the validations"
    if course.get("own_settings"):
        return "a tournament has changed its rates"
    finished = course["step"] if parts.schedule_by == "step" else course["epoch"] - (course["phase"] == "end")
    if any(_advances(state) != finished for _, state in pairs):
        return f"the scheduler has not counted the run's {finished} {parts.schedule_by}s"
    return None


def follow_script(parts: Parts, saved: ModelState) -> Callable[[], None]:
    """Bring the script's schedulers to the saved step. Call the result once the optimizer is restored."""
    pairs = _with_states(parts, saved)
    scheduler, state = pairs[0]
    if isinstance(scheduler, ReduceLROnPlateau):
        return partial(vars(scheduler).update, {name: x for name, x in state.items() if name in PROGRESS})
    parts.note_optimizer_has_stepped()
    for _ in range(_advances(state) - _advances(scheduler.state_dict())):
        advance(parts.scheduler, counting=True)
    groups = [group for each, _ in pairs for group in each.optimizer.param_groups]
    reached = [{name: group[name] for name in _scheduled(group)} for group in groups]

    def set_rates() -> None:
        for group, values in zip(groups, reached, strict=True):
            group.update(values)

    return set_rates


def _scheduled(group: dict[str, Any]) -> list[str]:
    return [name for name in (*_RATES, *(_MOMENTA if "base_momentum" in group else ())) if name in group]


def _with_states(parts: Parts, saved: ModelState) -> list[tuple[Any, dict[str, Any]]]:
    state = saved.leading["scheduler"]
    states = list(state.values()) if isinstance(parts.scheduler, Schedulers) else [state]
    return list(zip(each_scheduler(parts.scheduler), states, strict=False))


def _advances(state: dict[str, Any]) -> int:
    """How often a scheduler has stepped. A `ChainedScheduler` leaves the counting to its parts."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return _advances(state["_schedulers"][0])
    return int(state.get("last_epoch", -1))


def _is_function(label: str) -> bool:
    """A scheduler's state leaves its functions out."""
    return any(name in label for name in ("lr_lambdas", "scale_fn"))
