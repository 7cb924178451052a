"""What a trainer was given, checked."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...pipeline._internal import whole_number
from ...stages import Loader
from ...stages._internal import core_of, named_device
from ...store import Ranks, world
from .._checks import optional_count
from .._team._team import Team

_MODES = ("train", "validation", "test", "tournament", "predict")
_AUTOCAST_TYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Settings:
    """None of them changes while the trainer lives."""

    def __init__(
        self,
        loaders: Mapping[str, Loader],
        *,
        seed: int,
        device: str | torch.device,
        precision: str,
        accumulate: int,
        validate_every: int | None,
    ) -> None:
        _check_loaders(loaders)
        self.loaders = dict(loaders)
        self.seed = whole_number("seed", seed, 0)
        self.accumulate = whole_number("accumulate", accumulate, 1)
        self.validate_every = optional_count("validate_every", validate_every, 1)
        if validate_every is not None and loaders.get("validation") in (None, loaders.get("train")):
            raise ValueError(
                f"validate_every={validate_every} validates in the middle of an epoch, on a Loader of its "
                "own. Give the trainer one under 'validation'."
            )
        self.team = Team(_common_ranks(loaders))
        self.team.group.join()
        #: For the initializers and torch. The trainers of one job each have their own.
        self.model_seed = self.team.group.mixed(self.seed)
        self.device = self.team.group.own_device(_choose_device(device))
        self.precision = Precision(precision, self.device)

    def check_ranks(self) -> None:
        if self.loaders and _common_ranks(self.loaders) != self.team.ranks:
            raise RuntimeError(
                "torch.distributed has started or ended since this Trainer was made, so its ranks are wrong. "
                "Make it after init_process_group, and finish with it before destroy_process_group."
            )


class Precision:
    """Weights and gradients keep their type, and the step function runs under autocast."""

    def __init__(self, name: str, device: torch.device) -> None:
        if not isinstance(name, str) or name not in _AUTOCAST_TYPES:
            raise ValueError(f"precision={name!r} is unknown. Pass one of {list(_AUTOCAST_TYPES)}.")
        self.name = name
        self._type = _AUTOCAST_TYPES[name]
        self._device = device

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._type is None:
            return function(*arguments)
        with torch.autocast(self._device.type, self._type):
            return function(*arguments)

    def new_scaler(self) -> torch.amp.GradScaler | None:
        """Small gradients underflow float16, so its loss is scaled up for the backward pass."""
        return torch.amp.GradScaler(self._device.type) if self._type == torch.float16 else None


def _check_loaders(loaders: Mapping[str, Loader]) -> None:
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


def _common_ranks(loaders: Mapping[str, Loader]) -> Ranks:
    groups = {core_of(loader).ranks: mode for mode, loader in loaders.items()}
    if len(groups) > 1:
        one, other, *_ = groups.values()
        raise ValueError(
            f"The {one!r} and {other!r} loaders are shared by different ranks, but a trainer has one group "
            "of ranks. Give all its loaders the same ranks=, and make another Trainer for the rest."
        )
    return next(iter(groups)) if groups else world()


def _choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return named_device(device)
