"""Metrics that are not means: objects with `update` and `compute`, fed the samples of all ranks.

Merging each rank's state would be exact for some objects only. So the ranks exchange the arguments of
`update`, and each has a copy that has seen everything, which it can read alone and which resumes anywhere.
"""

import copy
import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ...stages._internal import map_tensors
from .._team._team import Team
from ._values import checked_name

Arguments = tuple[Any, ...]

_METHODS = ("update", "compute", "reset", "state_dict", "load_state_dict")


class _Share(NamedTuple):
    size: int
    arguments: Arguments


class Tallies:
    """One pass's copies of a model's metric objects. They take a batch in once it is committed."""

    def __init__(self, objects: Mapping[str, Any], team: Team, device: torch.device) -> None:
        self._objects = {name: _fresh_copy(each, device) for name, each in objects.items()}
        self._team = team
        self._device = device
        self._updated: set[str] = set()
        #: This rank's part of the current batch.
        self._staged: dict[str, _Share] = {}
        self._uncommitted: list[tuple[str, Arguments]] = []
        self._committed: list[tuple[str, Arguments]] = []
        self._results: dict[str, Any] | None = None

    def stage(self, returned: Mapping[str, Any], size: int) -> None:
        for name, value in returned.items():
            arguments = value if isinstance(value, tuple) else (value,)
            self._staged[name] = _Share(size, map_tensors(_kept, tuple(arguments)))

    def end_batch(self) -> None:
        """All ranks call this after each batch."""
        everyones, self._staged = [self._staged], {}
        if self._team.several:
            sent = self._team.meet("gathering metrics", map_tensors(torch.Tensor.cpu, everyones[0]))
            everyones = map_tensors(lambda tensor: tensor.to(self._device), sent)
        self._take_in()
        for name in self._objects:
            shares = [staged[name] for staged in everyones if name in staged]
            self._uncommitted += [(name, arguments) for arguments in _joined(shares)]
        self._results = None

    def commit(self) -> None:
        self._committed += self._uncommitted
        self._uncommitted = []

    def roll_back(self) -> None:
        self._staged, self._uncommitted, self._results = {}, [], None

    def results(self) -> dict[str, Any]:
        """The result of each object that has seen a sample, as numbers and nested lists."""
        if self._results is None:
            self._take_in()
            objects = {name: each for name, each in self._objects.items() if name in self._updated}
            for name in dict(self._uncommitted):
                objects[name] = copy.deepcopy(self._objects[name])
            for name, arguments in self._uncommitted:
                _update(name, objects[name], arguments)
            self._results = {}
            for name, each in objects.items():
                self._results |= _named_results(name, each.compute())
        return copy.deepcopy(self._results)

    def state_dict(self) -> dict[str, Any]:
        self._take_in()
        return {
            name: {"type": type(each).__name__, "state": _state_of(each), "used": name in self._updated}
            for name, each in self._objects.items()
        }

    def load_state_dict(self, state: Mapping[str, Any], *, begun: bool) -> None:
        """An object that missed the samples so far, if the pass has `begun`, sits out the rest of it."""
        for name, each in list(self._objects.items()):
            saved = state.get(name)
            if saved is not None and saved["type"] == type(each).__name__:
                if saved["used"]:
                    _load_state(each, map_tensors(lambda x: x.to(self._device), saved["state"]))
                    self._updated.add(name)
            elif begun:
                del self._objects[name]
                message = "The metric %r is new, so it is reported from the next epoch on."
                self._team.log(logging.WARNING, message, name)

    def _take_in(self) -> None:
        calls, self._committed = self._committed, []
        for name, arguments in calls:
            _update(name, self._objects[name], arguments)
            self._updated.add(name)


def check_metric_objects(objects: Mapping[str, Any], *, taken: Collection[str]) -> None:
    for name, each in objects.items():
        if checked_name(name, "metrics has an object") in taken:
            raise ValueError(f"metrics has an object named {name!r}, which is part of the loss. Rename it.")
        works = all(callable(getattr(each, method, None)) for method in _METHODS)
        if isinstance(each, type) or not works:
            raise TypeError(
                f"metrics[{name!r}] is {each!r}, which cannot accumulate a metric. Pass a torchmetrics "
                "object, or one with update, compute, reset, state_dict and load_state_dict."
            )


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, since the step may reuse it. Sums in half precision would soon stop growing."""
    narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to(torch.float32 if narrow else tensor.dtype, copy=True)


def _joined(shares: list[_Share]) -> list[Arguments]:
    """The arguments that one rank with the whole batch would have; or else those of each share in turn."""
    if (
        len(shares) > 1
        and (layout := _row_layout(shares[0]))
        and all(_row_layout(x) == layout for x in shares)
    ):
        # Rank r of P holds the places r, r+P and so on.
        order = torch.cat([torch.arange(share.size) for share in shares]).argsort(stable=True)
        columns = zip(*(share.arguments for share in shares), strict=True)
        return [tuple(torch.cat(column)[order] for column in columns)]
    return [share.arguments for share in shares]


def _row_layout(share: _Share) -> list[Any] | None:
    if all(isinstance(x, torch.Tensor) and x.shape[:1] == (share.size,) for x in share.arguments):
        return [(x.shape[1:], x.dtype) for x in share.arguments]
    return None


def _update(name: str, tally: Any, arguments: Arguments) -> None:
    try:
        with torch.no_grad():
            tally.update(*arguments)
    except Exception as error:
        error.add_note(f"This is metrics[{name!r}].update, given what step returned as {name!r}.")
        raise


def _named_results(name: str, result: Any) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        return {name: _plain(name, result)}
    parts = (
        _named_results(checked_name(f"{name}/{k}", "A metric has a result"), x) for k, x in result.items()
    )
    return {key: value for part in parts for key, value in part.items()}


def _plain(name: str, result: Any) -> Any:
    if isinstance(result, torch.Tensor | np.ndarray | np.generic):
        result = result.tolist()
    if isinstance(result, list | tuple):
        return [_plain(name, item) for item in result]
    if isinstance(result, int | float):
        return result
    raise TypeError(
        f"The metric {name!r} computed a {type(result).__name__}, which cannot be logged. Have compute "
        "return real numbers: one, an array or a list of them, or a dict of those."
    )


def _fresh_copy(original: Any, device: torch.device) -> Any:
    tally = copy.deepcopy(original)
    tally.reset()
    for part in _torchmetrics_in(tally).values():
        part.distributed_available_fn = _never  # its own sum over ranks would count each sample again
    return tally.to(device) if isinstance(tally, torch.nn.Module) else tally


def _state_of(tally: Any) -> Any:
    """The objects of torchmetrics leave their running state out of `state_dict`."""
    if not (parts := _torchmetrics_in(tally)):
        return tally.state_dict()
    return {
        name: (part.update_count, {key: _packed(part, key, x) for key, x in part.metric_state.items()})
        for name, part in parts.items()
    }


def _load_state(tally: Any, state: Mapping[str, Any]) -> None:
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
