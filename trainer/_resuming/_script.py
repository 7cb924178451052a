"""What a script says beyond its weights' shapes: its layers, transforms, schedule and other settings."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from ...stages import Loader
from ...stages._internal import core_of, datasets_beneath
from .._layouts._schedulers import each_scheduler
from .._model._model import Model, model_core
from .._state._callback import Callback, overrides
from ._facts import Facts, attributes, changes, code_of, facts_of, is_librarys, plain_attributes

#: The names under which `torch.compile` and activation checkpointing keep the layer that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
#: What torch's schedulers change as they advance, or take from the optimizer's rates.
PROGRESS = frozenset(
    {"last_epoch", "_step_count", "_last_lr", "base_lrs", "max_lrs", "T_cur", "T_i", "_is_initial"}
    | {"best", "num_bad_epochs", "cooldown_counter", "_get_lr_called_within_step", "optimizer"}
)
_MOST_DATASETS = 8


class Script:
    """Settings count as a trainer first sees them: callbacks may change them, and a resume skips calls."""

    def __init__(self, loaders: Mapping[str, Loader], callbacks: Iterable[Callback]) -> None:
        self._loaders, self._callbacks = loaders, callbacks
        #: By the model's name, with the scheduler that it had then.
        self._noted: dict[str, tuple[dict[str, Any], object]] = {}

    def note(self, model: Model) -> None:
        """Before a call restores or trains the model. Between calls, its layers may be replaced."""
        noted, scheduler = self._noted.get(model.name, ({}, object()))
        if not noted:
            noted["settings"] = _settings(model, self._loaders, self._callbacks)
        if scheduler is not model.scheduler:
            noted["schedule"] = schedule_facts([vars(each) for each in each_scheduler(model.scheduler)])
        self._noted[model.name] = noted | {"layers": layers_of(model.module)}, model.scheduler

    def of(self, model: Model) -> dict[str, Any]:
        return self._noted[model.name][0]

    def changes(self, model: Model, saved: Mapping[str, Any]) -> list[str]:
        return list(changes(self.of(model)["settings"], saved.get("settings", {})))


def layers_of(module: torch.nn.Module) -> dict[str, str]:
    """The kind of each layer, by its path."""
    return {path: _layer_kind(layer) for path, layer in _layers(module).items()}


def layer_differences(here: Mapping[str, str], there: Mapping[str, str]) -> Iterator[str]:
    for path in {**here, **there}:
        now, then = (repr(kinds[path]) if path in kinds else "absent" for kinds in (here, there))
        if now != then:
            yield f"{_layer_label(path)} is {now} here but {then} in the checkpoint"


def _settings(model: Model, loaders: Mapping[str, Loader], callbacks: Iterable[Callback]) -> Facts:
    objective = model_core(model).objective
    facts: Facts = {"objective": dict(objective.scales), "l2": objective.l2}
    facts |= code_of("step", model.step)
    for path, layer in _layers(model.module).items():
        if not isinstance(layer, LazyModuleMixin):
            facts |= code_of(type(layer).__name__, layer)
            facts |= {f"{name} of {_layer_label(path)}": x for name, x in plain_attributes(layer).items()}
    for mode, loader in loaders.items():
        core = core_of(loader)
        facts |= facts_of(f"the {mode} loader's transforms", list(core.options.batching.transforms))
        facts |= facts_of(f"the {mode} loader's collate_fn", core.options.collate_fn)
        if mode == "validation" and core.steps is not None:
            facts["the number of validation samples"] = len(core.reader)
        for number, dataset in enumerate(datasets_beneath(core.reader)[:_MOST_DATASETS]):
            for name, value in attributes(dataset).items():
                if "transform" in name or "augment" in name:
                    facts |= facts_of(f"{name} of the {mode} dataset{f' {number}' if number else ''}", value)
    clips = [each for each in callbacks if is_librarys(each) and overrides(each, "on_backward_end")]
    return facts | {"the clipping of gradients": list(map(repr, clips))}


def schedule_facts(states: list[Any]) -> Facts:
    """The settings among schedulers' attributes. That of a `LambdaLR` is its function."""
    facts: Facts = {}
    for number, state in enumerate(states):
        label = f"scheduler {number}'s" if len(states) > 1 else "the scheduler's"
        facts |= _schedule(label, state)
    return facts


def _schedule(label: str, state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in state.items():
        if name == "_schedulers":  # the parts of a SequentialLR or a ChainedScheduler
            for number, part in enumerate(value):
                yield from _schedule(f"{label} part {number}'s", getattr(part, "__dict__", part))
            yield f"{label} number of parts", len(value)
        elif name not in PROGRESS and not inspect.ismethod(value):
            yield from facts_of(f"{label} {name.lstrip('_')}", value, text=True).items()


def _layers(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    named = module.named_modules(remove_duplicate=False)
    return {".".join(x for x in path.split(".") if x not in _WRAPPED): layer for path, layer in named}


def _layer_label(path: str) -> str:
    return f"layer {path!r}" if path else "the module"


def _layer_kind(layer: torch.nn.Module) -> str:
    """The same after its first call, after sharding or scripting, and with batch norm over the ranks."""
    own = next(x for x in type(layer).__mro__ if not x.__module__.startswith("torch.distributed."))
    if isinstance(layer, LazyModuleMixin):
        own = layer.cls_to_become or own
    if issubclass(own, _BatchNorm):
        return "BatchNorm"
    return str(layer.original_name) if isinstance(layer, torch.jit.ScriptModule) else own.__name__
