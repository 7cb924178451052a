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
from ._facts import Facts, attributes, changes, code_of, facts_of, is_librarys, layer_settings

#: The names under which `torch.compile` and activation checkpointing keep the layer that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
#: What torch's schedulers change as they advance, or take from the optimizer's rates.
PROGRESS = frozenset(
    {"last_epoch", "_step_count", "_last_lr", "base_lrs", "T_cur", "T_i", "_is_initial"}
    | {"best", "num_bad_epochs", "cooldown_counter", "_get_lr_called_within_step", "optimizer"}
)
_MOST_DATASETS, _MOST_VERSIONS = 8, 4


class Script:
    """One model's part of it.

    Callbacks may change settings, and a resume skips the calls in which they did. So a checkpoint keeps the
    versions with which calls began, and only a value that none of them had is a change.
    """

    def __init__(self, model: Model, loaders: Mapping[str, Loader], callbacks: Iterable[Callback]) -> None:
        self._loaders, self._callbacks = loaders, callbacks
        #: The optimizer's settings with which the run began.
        self.first_groups: list[Facts] = model_core(model).parts.optimizer_settings()
        #: By part: `layers`, `schedule`, `model`, `training`, and each loader's mode.
        self._versions: dict[str, list[Facts]] = {}
        self._scheduler = model.scheduler
        self._said: set[str] = set()

    def note(self, model: Model) -> None:
        """Before a call restores or trains the model."""
        if model.scheduler is not self._scheduler:
            self._scheduler, self._versions["schedule"] = model.scheduler, []
        parts = {
            "layers": layers_of(model.module),
            "schedule": schedule_facts([vars(each) for each in each_scheduler(model.scheduler)]),
            "model": _model_facts(model.module),
            "training": _training_facts(model, self._callbacks),
            **{mode: _loader_facts(mode, loader) for mode, loader in self._loaders.items()},
        }
        for part, facts in parts.items():
            self._versions[part] = _with_version(self._versions.get(part, []), facts)

    @property
    def schedule(self) -> Facts:
        return self._versions["schedule"][-1]

    def state_dict(self, model: Model) -> dict[str, Any]:
        layers = _with_version(self._versions["layers"], layers_of(model.module))
        return self._versions | {"layers": layers, "optimizer": self.first_groups}

    def news(self, saved: Mapping[str, Any], mode: str | None = None) -> list[str]:
        """The changes that have not been named yet: all, or those that bear on an evaluation in `mode`."""
        layers = self._versions["layers"][-1]
        found = list(layer_differences(layers, saved.get("layers", [layers])[-1]))
        for part in ("model", "training", *self._loaders) if mode is None else ("model", mode):
            found += changes(self._versions[part][-1], saved.get(part, []))
        new = [each for each in found if each not in self._said]
        self._said.update(new)
        return new


def _with_version(versions: list[Facts], facts: Facts) -> list[Facts]:
    """The first, and the latest few that differ."""
    versions = [*(each for each in versions if repr(each) != repr(facts)), facts]
    return [versions[0], *versions[1:][1 - _MOST_VERSIONS :]]


def layers_of(module: torch.nn.Module) -> dict[str, str]:
    """The kind of each layer, by its path."""
    return {path: _layer_kind(layer) for path, layer in _layers(module).items()}


def layer_differences(here: Mapping[str, str], there: Mapping[str, str]) -> Iterator[str]:
    for path in {**here, **there}:
        now, then = (repr(kinds[path]) if path in kinds else "absent" for kinds in (here, there))
        if now != then:
            yield f"{_layer_label(path)} is {now} here but {then} in the checkpoint"


def _model_facts(module: torch.nn.Module) -> Facts:
    facts: Facts = {}
    for path, layer in _layers(module).items():
        if not isinstance(layer, LazyModuleMixin):
            facts |= code_of(type(layer).__name__, layer)
            facts |= {f"{name} of {_layer_label(path)}": x for name, x in layer_settings(layer).items()}
    return facts


def _training_facts(model: Model, callbacks: Iterable[Callback]) -> Facts:
    objective = model_core(model).objective
    clips = [each for each in callbacks if is_librarys(each) and overrides(each, "on_backward_end")]
    facts = {"objective": dict(objective.scales), "l2": objective.l2, "clipping": list(map(repr, clips))}
    # A step's variables are often counters and clocks.
    return facts | facts_of("step", model.step, variables=False)


def _loader_facts(mode: str, loader: Loader) -> Facts:
    core = core_of(loader)
    facts = facts_of(f"the {mode} loader's transforms", list(core.options.batching.transforms))
    facts |= facts_of(f"the {mode} loader's collate_fn", core.options.collate_fn)
    if mode == "validation" and core.steps is not None:
        facts["the number of validation samples"] = len(core.reader)
    for number, dataset in enumerate(datasets_beneath(core.reader)[:_MOST_DATASETS]):
        for name, value in attributes(dataset).items():
            first = value[0] if isinstance(value, list | tuple) and value else value
            if callable(first) or "transform" in name:
                facts |= facts_of(f"{name} of the {mode} dataset{f' {number}' if number else ''}", value)
    return facts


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
                if not isinstance(part, dict):
                    yield f"{label} part {number}", type(part).__name__
            yield f"{label} number of parts", len(value)
        elif name not in PROGRESS and not inspect.ismethod(value):
            yield from facts_of(f"{label} {name.lstrip('_')}", value, text=True).items()


def _layers(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    named = module.named_modules(remove_duplicate=False)
    return {".".join(x for x in path.split(".") if x not in _WRAPPED): layer for path, layer in named}


def _layer_label(path: str) -> str:
    return f"layer {path!r}" if path else "the module"


def _layer_kind(layer: torch.nn.Module) -> str:
    """The same after its first call, after sharding, and with batch norm over the ranks."""
    own = next(x for x in type(layer).__mro__ if not x.__module__.startswith("torch.distributed."))
    if isinstance(layer, LazyModuleMixin):
        own = layer.cls_to_become or own
    return "BatchNorm" if issubclass(own, _BatchNorm) else own.__name__
