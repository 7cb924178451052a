"""Taking over another trainer's model, and mutating it.

A scheduler keeps its own place and length, since trainers' epochs differ. It takes only the partner's rates.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._layouts._schedulers import each_scheduler
from .._model._model import Model, model_core
from .._team._random_state import preserved_random_state, seed_torch
from ._contest import Mutation

#: Where torch's schedulers keep rates: on themselves, with one for each group, and in the optimizer's groups.
_SCHEDULERS_RATES = ("base_lrs", "max_lrs", "_last_lr")
_GROUPS_RATES = ("initial_lr", "max_lr", "min_lr")


def training_state(model: Model) -> dict[str, Any]:
    """What an adopter takes besides the module's state."""
    optimizer = model_core(model).layout.optimizer_state()
    return {"optimizer": optimizer, "rates": [_rates(x) for x in _schedulers(model)]}


def adopt(model: Model, state: dict[str, Any]) -> None:
    core = model_core(model)
    core.layout.load_module_state(state["module"])
    core.layout.load_optimizer_state(state["optimizer"])
    core.parts.note_optimizer_has_stepped()
    for scheduler, rates in zip(_schedulers(model), state["rates"], strict=True):
        vars(scheduler).update(rates)


def mutate(model: Model, mutation: Mutation, key: list[int], device: torch.device) -> None:
    """Call the hook with all generators seeded by `key`, which is the same on a trainer's ranks."""
    assert model.optimizer is not None
    rng = np.random.default_rng(key)
    before = [float(group["lr"]) if "lr" in group else 0.0 for group in model.optimizer.param_groups]
    rates = [_rates(scheduler) for scheduler in _schedulers(model)]
    with preserved_random_state(device), torch.no_grad():
        seed = int(rng.integers(2**32))
        seed_torch(seed, device)
        np.random.seed(seed)
        random.seed(seed)
        mutation(model, rng)
    if rates == [_rates(scheduler) for scheduler in _schedulers(model)]:
        for group, old in zip(model.optimizer.param_groups, before, strict=False):
            if old and float(group["lr"]) != old:
                _scale_schedule(model, group, float(group["lr"]) / old)


def _scale_schedule(model: Model, group: dict[str, Any], factor: float) -> None:
    """Most schedulers work out each rate from a base, and would undo a change of `lr` at their next step."""
    group.update({name: group[name] * factor for name in _GROUPS_RATES if name in group})
    for scheduler in _schedulers(model):
        for name, rates in _rates(scheduler).items():
            pairs = zip(rates, scheduler.optimizer.param_groups, strict=False)
            setattr(scheduler, name, [rate * factor if its is group else rate for rate, its in pairs])


def _rates(scheduler: Any) -> dict[str, list[Any]]:
    return {name: list(vars(scheduler)[name]) for name in _SCHEDULERS_RATES if name in vars(scheduler)}


def _schedulers(model: Model) -> Iterator[Any]:
    pending = each_scheduler(model.scheduler)
    while pending:
        yield (scheduler := pending.pop())
        pending += getattr(scheduler, "_schedulers", ())  # those of SequentialLR and ChainedScheduler
