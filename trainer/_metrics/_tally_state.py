"""Copying and saving metric objects. Those of torchmetrics leave their running state out of `state_dict`."""

import copy
from collections.abc import Mapping
from typing import Any

import torch


def is_saveable(tally: Any) -> bool:
    return all(callable(getattr(tally, method, None)) for method in ("state_dict", "load_state_dict"))


def fresh_copy(original: Any, device: torch.device) -> Any:
    tally = copy.deepcopy(original)
    tally.reset()
    for part in _torchmetrics_in(tally).values():
        part.distributed_available_fn = _never  # its own sum over ranks would count each sample again
    return tally.to(device) if isinstance(tally, torch.nn.Module) else tally


def tally_state(tally: Any) -> Any:
    if not (parts := _torchmetrics_in(tally)):
        return tally.state_dict()
    return {
        name: (part.update_count, {key: _packed(part, key, x) for key, x in part.metric_state.items()})
        for name, part in parts.items()
    }


def load_tally_state(tally: Any, state: Mapping[str, Any]) -> None:
    if not (parts := _torchmetrics_in(tally)):
        tally.load_state_dict(copy.deepcopy(state))
    for name, part in parts.items():
        part._update_count, values = state[name]
        if unknown := values.keys() - part.metric_state.keys():
            raise ValueError(
                f"The checkpoint gives {type(part).__name__} the state {min(map(repr, unknown)):.80}, which "
                "it does not have. Resume with the metric as it was, or give the new one another name."
            )
        for key, value in values.items():
            setattr(part, key, copy.deepcopy(value))


def _torchmetrics_in(tally: Any) -> dict[str, Any]:
    """The object itself, and those that it wraps or collects."""
    modules = tally.named_modules() if isinstance(tally, torch.nn.Module) else ()
    return {name: part for name, part in modules if hasattr(type(part), "update_count")}


def _packed(part: Any, key: str, value: Any) -> Any:
    """One tensor in place of one per batch, where the metric would join them anyway."""
    joined = getattr(part._reductions[key], "__name__", None) == "dim_zero_cat"
    if joined and isinstance(value, list) and len({(x.ndim > 0, x.shape[1:], x.dtype) for x in value}) == 1:
        return [torch.cat(value)] if value[0].ndim else value
    return value


def _never() -> bool:
    return False
