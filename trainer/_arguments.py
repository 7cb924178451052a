"""Checks on what a trainer is given."""

from collections.abc import Mapping, Sequence

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..stages import Loader
from ..stages._internal import core_of, named_device, require_mpi
from ..store import Ranks, world
from ._layouts._optimizers import parameters_of
from ._model._model import Model
from ._resuming._checkpoint import Checkpoint
from ._state._callback import Callback
from ._state._course import Limits
from ._tournament import Tournament

_MODES = ("train", "validation", "test", "tournament", "predict")


def check_optimizer(model: Model, loaders: Mapping[str, Loader]) -> None:
    check_model(model)
    if model.optimizer is None:
        raise ValueError(f"{model.name!r} has no optimizer, so it cannot train. Pass Model an optimizer.")
    optimized = set(map(id, parameters_of(model.optimizer)))
    if optimized.isdisjoint(map(id, model.module.parameters())):
        raise ValueError(
            f"The optimizer of {model.name!r} holds none of its module's parameters, so training would "
            "not change the module. Make it from module.parameters(), after copying or replacing layers."
        )
    if isinstance(model.scheduler, ReduceLROnPlateau) and "validation" not in loaders:
        raise ValueError(
            "ReduceLROnPlateau follows the validation loss, but the trainer has no 'validation' loader. "
            "Add one, or choose another scheduler."
        )


def check_ends(limits: Limits, callbacks: Sequence[Callback]) -> None:
    may_be_stopped = any(not isinstance(callback, Checkpoint | Tournament) for callback in callbacks)
    if not (may_be_stopped or any(number is not None for number in limits.numbers.values())):
        raise ValueError("train was given no limit, so it would never end. Pass epochs, batches or seconds.")


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model is a {type(model).__name__}. Wrap a module as Model(module, step).")


def check_loaders(loaders: Mapping[str, Loader]) -> None:
    if not isinstance(loaders, Mapping):
        raise TypeError(f"loaders is a {type(loaders).__name__}. Pass a dict such as {{'train': loader}}.")
    for mode, loader in loaders.items():
        if mode not in _MODES:
            raise ValueError(f"{mode!r} is not a mode, so its loader would go unused. Use one of {_MODES}.")
        if not isinstance(loader, Loader):
            raise TypeError(
                f"The {mode!r} loader is a {type(loader).__name__}, whose place cannot be saved. "
                "Pass headrace.stages.Loader(dataset, batch_size)."
            )


def common_ranks(loaders: Mapping[str, Loader]) -> Ranks:
    groups = {core_of(loader).ranks: mode for mode, loader in loaders.items()}
    if len(groups) > 1:
        one, other, *_ = groups.values()
        raise ValueError(
            f"The {one!r} and {other!r} loaders are shared by different ranks, but a trainer has one group "
            "of ranks. Give all its loaders the same ranks=, and make another Trainer for the rest."
        )
    ranks = next(iter(groups)) if groups else world()
    require_mpi(ranks, "a Trainer on several ranks", "keep your own loop and use only the Loader")
    return ranks


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return named_device(device)
