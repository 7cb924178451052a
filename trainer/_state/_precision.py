"""Mixed precision: weights and gradients keep their type, and the step function runs under autocast."""

from collections.abc import Callable
from typing import Any

import torch

_AUTOCAST_TYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Precision:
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
