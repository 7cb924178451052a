"""Ending training at the first NaN or infinity, before it reaches a checkpoint."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parameter import is_lazy

from ...stages._internal import Indices, core_of, first_missing
from .._layouts._optimizers import parameters_of
from .._layouts._shards import held_values
from .._metrics._values import Term, widened
from .._model._model import Model
from .._state._callback import Callback
from .._state._context import Context, record_of
from .._state._settings import Settings

Floats = NDArray[np.floating[Any]]

_SAMPLES_SHOWN = 256
_BATCHES_SHOWN = 4
_STEPS_KEPT = 32
#: A float16 gradient that is not finite even at this loss scale has not overflowed.
_LEAST_SCALE = 2.0**-24


class StopOnNonFinite(Callback):
    """Says when a NaN or an infinity ends training. A trainer without one acts as with `StopOnNonFinite()`,
    unless it has a `Tournament`.

    Args:
        each_step: Whether each loss and gradient is checked. The weights are checked before any save.
    """

    def __init__(self, *, each_step: bool = True) -> None:
        self._each_step = each_step


class FiniteCheck:
    """Raises `FloatingPointError` on all ranks, which call each method together but for `note_loss`.

    A GPU's results are read once they have arrived, so only a save waits for them.
    """

    def __init__(
        self, settings: Settings, callbacks: Sequence[Callback], saved: Callable[[], None], *, rescued: bool
    ) -> None:
        """`saved` waits for the last save. A model that has diverged may be `rescued` by a tournament."""
        given = [each._each_step for each in callbacks if isinstance(each, StopOnNonFinite)]
        self.each_step = any(given) if given else not rescued
        self._goes_on = rescued and not given
        self._settings, self._team, self._saved = settings, settings.team, saved
        self._steps = 0
        self._losses: list[_Loss] = []
        self._unread: deque[_Step] = deque()
        #: The tensors that were finite when a call of `train` began.
        self._watched: WeakKeyDictionary[torch.nn.Module, set[str]] = WeakKeyDictionary()
        #: The latest steps that were sound here. Another rank's shard of their gradient may not have been.
        self._read: deque[_Step] = deque(maxlen=_STEPS_KEPT)
        self._has_warned = False

    def begin(self, module: torch.nn.Module) -> None:
        self._losses, self._unread = [], deque()
        held = dict(_saved_floats(module))
        finite = held.keys() - set(_non_finite(held))
        self._watched.setdefault(module, set()).update(finite)

    def note_loss(self, context: Context, loss: Term) -> None:
        if self.each_step:
            number, indices = record_of(context).place
            weight = _to_host(loss.weight) if isinstance(loss.weight, torch.Tensor) else loss.weight
            place = context.epoch, number, context.step
            values = loss.values.detach()
            if self._settings.precision.name == "float16":  # the scaler skips an overflow
                values = values.nan_to_num(math.nan, posinf=0, neginf=0)
            self._losses.append(_Loss(place, indices, _to_host(values), weight))

    def check_step(
        self, context: Context, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None
    ) -> None:
        """Before the optimizer steps."""
        if not self.each_step:
            return
        gradients = (each.grad for each in parameters_of(optimizer) if each.grad is not None)
        largest = _largest(gradients)
        if scaler is not None:  # it finds its scale by overflowing, and skips those steps
            scale = scaler.scale(torch.ones((), device=self._settings.device))
            largest = largest.to(scale.device).where(scale < _LEAST_SCALE, 0.0)
        self._steps += 1
        losses, self._losses = self._losses, []
        self._unread.append(_Step(self._steps, _to_host(largest), _arrival(self._settings.device), losses))
        self._check_steps(context, wait=False)

    def allows_save(self, context: Context, models: Iterable[Model]) -> bool:
        """It raises rather than refuse, except in a tournament."""
        self._check_steps(context, wait=True)
        # A finite gradient can still overflow a weight.
        own = [
            f"{name!r} of {model.name!r}"
            for model in models
            for watched in [self._watched.get(model.module, ())]
            for name in _non_finite({name: x for name, x in _saved_floats(model.module) if name in watched})
        ]
        first = next(chain(*self._team.meet("checking the weights", own[:1])), None)
        if first is not None:
            fault = f"{first} holds NaN or infinity after {context.step} optimizer steps"
            if not self._goes_on:
                self._raise(context, fault)
            if not self._has_warned:
                message = "Trainer %d saves nothing until it adopts another's model: %s."
                self._team.log(logging.WARNING, message, self._team.ranks.group, fault)
        self._has_warned = first is not None
        return first is None

    def _check_steps(self, context: Context, *, wait: bool) -> None:
        if not self._team.anyone(self._first_bad(wait=wait) is not None, "checking losses and gradients"):
            return
        bad = self._first_bad(wait=True)
        first = min(self._team.meet("finding the step", math.inf if bad is None else bad.number))
        # A collate_fn or a stage of the user's may have put the samples in another order.
        in_order = core_of(self._settings.loaders["train"]).options.transforms_come_last
        steps = (each for each in chain(self._read, self._unread) if each.number == first)
        own = [step.suspects(self._team.ranks.rank, in_order=in_order) for step in steps]
        self._unread.clear()
        self._raise(context, _blame(list(chain(*self._team.meet("naming the batch", own)))))

    def _first_bad(self, *, wait: bool) -> "_Step | None":
        while self._unread and self._unread[0].has_arrived(wait=wait):
            if not self._unread[0].is_finite():
                return self._unread[0]
            self._read.append(self._unread.popleft())
        return None

    def _raise(self, context: Context, fault: str) -> None:
        # An error that no one catches ends the job, and with it the last good checkpoint's write.
        self._saved()
        if place := first_missing(core_of(self._settings.loaders["train"]).reader):
            remedy = missing_values(place)
        else:
            remedy = (
                "Look at the data and at the step function's logarithms, roots and divisions, or lower the "
                "learning rate."
            )
        raise FloatingPointError(
            f"Training of {context.model.name!r} has stopped: {fault}. Nothing was saved since. {remedy}"
        )


def missing_values(place: str) -> str:
    return (
        f"The data has missing values, which are read as NaN; the first is in {place}. Fill them in (in the "
        "file, or with np.nan_to_num in a transform), leave their rows out with subset, or leave the column "
        "out of fields. If they are handled already, the loss has diverged: lower the learning rate."
    )


class _Loss(NamedTuple):
    #: The batch's epoch and step, and the optimizer steps before it.
    place: tuple[int, int, int]
    indices: Indices
    #: For each sample, or for the whole batch.
    values: Floats
    weight: Floats | float

    def finite(self) -> NDArray[np.bool_]:
        # 0/0 is no fault in a batch that counts for nothing.
        return np.logical_or(np.isfinite(self.values.reshape(-1)), self.weight == 0, dtype=np.bool_)


class _Suspects(NamedTuple):
    #: Those of this rank's batches whose loss is not finite, and all of them.
    by_loss: list[str]
    by_gradient: list[str]


class _Step(NamedTuple):
    """What is known of one optimizer step on this rank. From a GPU, the arrays are on their way."""

    number: int
    gradient: Floats
    arrival: torch.cuda.Event | None
    losses: list[_Loss]

    def has_arrived(self, *, wait: bool) -> bool:
        if self.arrival is not None and wait:
            self.arrival.synchronize()
        return self.arrival is None or bool(self.arrival.query())  # type: ignore[no-untyped-call]

    def is_finite(self) -> bool:
        return math.isfinite(self.gradient) and all(loss.finite().all() for loss in self.losses)

    def suspects(self, rank: int, *, in_order: bool) -> _Suspects:
        found = _Suspects([], [])
        for loss in self.losses:
            found.by_gradient.append(_describe(loss.place, rank, loss.indices))
            if not (finite := loss.finite()).all():
                exact = in_order and len(finite) == len(loss.indices)
                found.by_loss.append(_describe(loss.place, rank, loss.indices[~finite if exact else ...]))
        return found


def _describe(place: tuple[int, int, int], rank: int, indices: Indices) -> str:
    batch = "batch.epoch {}, batch.step {}, after {} optimizer steps".format(*place)
    more = f" and {len(indices) - _SAMPLES_SHOWN:,} more" if len(indices) > _SAMPLES_SHOWN else ""
    return f"{batch}, on rank {rank}, samples {np.asarray(indices[:_SAMPLES_SHOWN]).tolist()}{more}"


def _blame(ranks: list[_Suspects]) -> str:
    by_loss = [each for rank in ranks for each in rank.by_loss]
    batches = list(dict.fromkeys(by_loss or (each for rank in ranks for each in rank.by_gradient)))
    more = f"; and in {len(batches) - _BATCHES_SHOWN} more" if len(batches) > _BATCHES_SHOWN else ""
    what = "the loss is NaN or infinite" if by_loss else "the loss is finite but its gradient is not"
    return f"{what} at {'; at '.join(batches[:_BATCHES_SHOWN])}{more}"


def _arrival(device: torch.device) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def _to_host(tensor: torch.Tensor) -> Floats:
    """From a GPU, the array is filled later."""
    return widened(tensor.detach()).to("cpu", non_blocking=tensor.is_cuda).numpy()


def _largest(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The largest magnitude passes NaN on, and unlike a sum of squares it cannot overflow."""
    held = [_comparable(each) for each in map(held_values, tensors) if each.numel()]
    if held and all(each.is_cpu for each in held):  # where the norm takes ten times as long
        return torch.stack([end for each in held for end in torch.aminmax(each)]).abs().max()
    return torch.nn.utils.get_total_norm(held, math.inf)


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.abs() if tensor.is_complex() else tensor.float() if tensor.itemsize == 1 else tensor


def _saved_floats(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for path, part in module.named_modules():
        for name, tensor in chain(part.named_parameters(recurse=False), part.named_buffers(recurse=False)):
            is_float = tensor.is_floating_point() or tensor.is_complex()
            if is_float and name not in part._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), tensor


def _non_finite(tensors: dict[str, torch.Tensor]) -> list[str]:
    """In a buffer, -inf is a mask or a logarithm."""
    filled = {name: x for name, x in tensors.items() if not (is_lazy(x) or x.is_meta)}
    if _are_finite(filled.values()):
        return []
    return [
        name
        for name, x in filled.items()
        if not _are_finite([x if isinstance(x, torch.nn.Parameter) else _comparable(held_values(x)).relu()])
    ]


def _are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return math.isfinite(_to_host(_largest(tensors).cpu()))
