"""What a model consists of, apart from its step function."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ._optimizers import kind_of, members, parameters_of
from ._schedulers import scheduler_kind, settled_unit


@dataclass(eq=False)
class Parts:
    """`Model` shows these as its attributes. A script may replace them, so they are looked up here."""

    name: str
    #: What steps are given: the module, in `torch.compile`'s wrapper if it came in one.
    given_module: torch.nn.Module
    optimizer: Optimizer | None
    scheduler: LRScheduler | None
    given_schedule_by: str | None
    distribution: str

    @property
    def module(self) -> torch.nn.Module:
        return uncompiled(self.given_module)

    @module.setter
    def module(self, module: torch.nn.Module) -> None:
        if module is not self.module:  # `model.module = model.module.double()` stays compiled
            self.given_module = module

    @property
    def schedule_by(self) -> str | None:
        given = self.given_schedule_by
        return settled_unit(self.scheduler) if given is None else given

    @schedule_by.setter
    def schedule_by(self, unit: str | None) -> None:
        self.given_schedule_by = unit

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [] if self.optimizer is None else self.optimizer.param_groups

    @property
    def optimized(self) -> list[torch.Tensor]:
        return [] if self.optimizer is None else parameters_of(self.optimizer)

    def parameters(self, *, training: bool) -> dict[str, torch.Tensor]:
        """The module's parameters; for training, also those that only the optimizer has."""
        named: dict[str, torch.Tensor] = dict(self.module.named_parameters())
        known, optimized = set(map(id, named.values())), self.optimized if training else []
        return named | {f"optimizer's {n}": each for n, each in enumerate(optimized) if id(each) not in known}

    def first_names(self) -> dict[str, str]:
        """For each name of a parameter, the one that `named_parameters` gives it. Tied ones have several."""
        firsts: dict[int, str] = {}
        named = self.module.named_parameters(remove_duplicate=False)
        return {name: firsts.setdefault(id(parameter), name) for name, parameter in named}

    def optimizer_named(self, name: str | None) -> Optimizer:
        """One of the optimizers that were given as a dict; for None, all as one."""
        named = members(self.optimizer)
        if name is None and self.optimizer is not None:
            return self.optimizer
        if not isinstance(name, str) or name not in named:
            raise ValueError(
                f"{self.name!r} has no optimizer named {name!r}, only {list(named)}. Use one of those names, "
                "or give Model its optimizers by name: optimizer={'name': optimizer, ...}."
            )
        return named[name]

    def enter_train_mode(self) -> None:
        # A module in train mode may have parts that were put in eval mode on purpose.
        if not self.module.training:
            self.module.train()

    def note_optimizer_has_stepped(self) -> None:
        """Otherwise a scheduler whose first step comes right after a resume warns that it is out of order."""
        if self.optimizer is not None:
            for optimizer in (self.optimizer, *members(self.optimizer).values()):
                vars(optimizer)["_opt_called"] = True

    def optimizer_settings(self) -> list[dict[str, Any]]:
        return [{key: plain_setting(x) for key, x in each.items() if key != "params"} for each in self.groups]

    def recipe(self) -> dict[str, Any]:
        """What two models must have in common to take each other's optimizer and scheduler state."""
        return {
            "optimizer": None if self.optimizer is None else kind_of(self.optimizer),
            "parameters per optimizer group": [len(group["params"]) for group in self.groups],
            "scheduler": None if self.scheduler is None else scheduler_kind(self.scheduler),
            "schedule_by": None if self.scheduler is None else self.schedule_by,
        }

    def describe(self, shape: Callable[[torch.Tensor], torch.Size], *, training: bool) -> dict[str, Any]:
        """What the ranks' copies must have in common before values can be copied between them."""
        parameters = self.parameters(training=training)
        if lazy := [name for name, parameter in parameters.items() if is_lazy(parameter)]:
            raise ValueError(
                f"{lazy[0]!r} has no shape yet, so each rank would draw its own values for it. Call the "
                "module once first, on loader.peek() for example."
            )
        facts: dict[str, Any] = {"the model's name": self.name}
        for name, parameter in parameters.items():
            frozen = ", frozen" if training and not parameter.requires_grad else ""
            facts[f"parameter {name!r}"] = f"{parameter.dtype} of shape {tuple(shape(parameter))}{frozen}"
        facts["the parameters' order"] = f"{zlib.crc32(repr(list(parameters)).encode()):08x}"
        if training and self.optimizer is not None:
            facts["the optimizer"] = type(self.optimizer).__name__
            facts["the scheduler"] = self.scheduler and (type(self.scheduler).__name__, self.schedule_by)
            for number, group in enumerate(self.groups):
                facts[f"the size of optimizer group {number}"] = len(group["params"])
                for key, value in group.items():
                    if _is_numbers(value):
                        facts[f"{key} of optimizer group {number}"] = repr(value)
        return facts


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def plain_setting(setting: Any) -> Any:
    if isinstance(setting, list | tuple):
        return tuple(map(plain_setting, setting))
    return setting.tolist() if hasattr(setting, "tolist") else setting


def _is_numbers(setting: object) -> bool:
    """One number, or several, such as Adam's `betas`."""
    return all(isinstance(x, int | float) for x in (setting if isinstance(setting, tuple) else [setting]))


@contextmanager
def eval_mode(module: torch.nn.Module) -> Iterator[None]:
    """Afterwards each submodule has its own flag back."""
    flags = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        # Parents come before their children, and `train` may be overridden to do more than set the flag.
        for part, training in flags:
            if part.training != training:
                part.train(training)
        for part, training in flags:  # a part that two parents share may have been switched twice
            part.training = training
