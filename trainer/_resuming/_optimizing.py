"""Resuming a model's optimizer and schedulers, where the script may have changed their settings.

A changed schedule is taken up as if it had been the run's from its first step.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._layouts._parts import Parts, plain_setting
from .._layouts._schedulers import Schedulers, advance, each_scheduler
from .._model._model import ModelCore
from ._facts import Facts, changed_labels, changes
from ._found import Found, few
from ._model_state import ModelState
from ._script import PROGRESS, Script, schedule_facts

#: What torch's schedulers set in an optimizer's groups, and what those that cycle the momentum set too.
_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_MOMENTA = ("momentum", "betas", "base_momentum", "max_momentum")
#: Of those, the ones that they keep changing, by the setting that shows it.
_MOVING = {"initial_lr": ("lr",), "base_momentum": ("momentum", "betas")}


def resume_optimizer(core: ModelCore, found: Found, script: Script, *, after_skips: bool) -> None:
    """The checkpoint must have the same kinds of optimizer and scheduler."""
    parts, saved, here = core.parts, found.models[core.parts.name], script.schedule
    warn = partial(core.layout.team.log, logging.WARNING)
    versions = saved.script.get("schedule") or [_schedule_in_states(parts, saved)]
    changed = list(changes(here, versions))
    # The script may have computed those from the optimizer's rate, which a skipped call has left as it was.
    if changed and after_skips and all(isinstance(here[x], float) for x in changed_labels(here, versions)):
        warn("The resumed run keeps its schedule, though %s.", few(changed))
        changed = []
    if changed and (reason := _obstacle(parts, saved)):
        found.refuse([f"{few(changed)}, and the new schedule cannot be taken up, since {reason}"])
    set_rates = _follow_script(parts, saved) if changed else None
    asked = parts.optimizer_settings()
    if parts.optimizer is not None:
        core.layout.load_optimizer_state(saved.replicated["optimizer"])
    parts.note_optimizer_has_stepped()
    core.weights.freezing.load_state_dict(saved.leading["frozen"])
    first = saved.script.get("optimizer", [])
    earlier = (None if after_skips else first) or saved.leading["course"].get("own_settings") or []
    kept = list(_overridden(asked, parts.optimizer_settings(), earlier))
    if set_rates is not None:
        set_rates()
        before, kept = kept, list(_overridden(asked, parts.optimizer_settings(), earlier))
        changed += [f"the checkpoint has {each}" for each in before if each not in kept]
        step = saved.leading["course"]["step"]
        warn("%r follows the script's new schedule from step %d on: %s.", parts.name, step, few(changed))
    elif parts.scheduler is not None:
        parts.scheduler.load_state_dict(saved.leading["scheduler"])
    if kept:
        script.first_groups = first
        warn("The resumed run keeps its %s.", "; ".join(kept))


def _overridden(groups: list[Facts], restored: list[Facts], earlier: list[Facts]) -> Iterator[str]:
    """The script's settings that are neither the checkpoint's, nor those that the run had `earlier`."""
    for number, (here, there) in enumerate(zip(groups, restored, strict=True)):
        began = earlier[number] if number < len(earlier) else there
        shared = [name for name in here if name in there]
        moving = [name for origin, names in _MOVING.items() if origin in shared for name in names]
        place = f" in optimizer group {number}" if len(groups) > 1 else ""
        for name in shared:
            asked, kept = here[name], there[name]
            if name not in moving and asked not in (kept, plain_setting(began.get(name, kept))):
                yield f"{name} of {kept!r}{place}, not {asked!r}"


def _schedule_in_states(parts: Parts, saved: ModelState) -> Facts:
    """Only of torch's schedulers is it known which part of a state is a setting. Functions are not in it."""
    known = [
        state if type(x).__module__.startswith("torch.") else {} for x, state in _with_states(parts, saved)
    ]
    unsure = ("lr_lambdas", "scale_fn", "max_lrs")  # a tournament changes the last
    return {
        label: x for label, x in schedule_facts(known).items() if not any(map(label.__contains__, unsure))
    }


def _obstacle(parts: Parts, saved: ModelState) -> str | None:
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


def _follow_script(parts: Parts, saved: ModelState) -> Callable[[], None]:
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
