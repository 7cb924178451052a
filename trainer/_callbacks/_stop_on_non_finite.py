"""Ending training at the first NaN or infinity, before it reaches a checkpoint."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from ...stages._internal import Indices, core_of
from .._layouts._optimizers import parameters_of
from .._layouts._shards import held_values
from .._metrics._values import Term
from .._resuming._run_state import run_of
from .._state._callback import Callback
from .._state._context import Context, record_of

#: How many optimizer steps late a device's results are read, so that it still has work while the host waits.
_LAG = {"cuda": 3}
_SAMPLES_SHOWN = 256
_BATCHES_SHOWN = 4


class StopOnNonFinite(Callback):
    """Raises `FloatingPointError` on all ranks when a training loss or gradient is NaN or infinite.

    The error names the batch. No checkpoint is written from then on, nor one with a weight or a buffer that
    has stopped being finite. On the CPU it comes before the optimizer steps; on a GPU, three steps later.
    """

    def __init__(self) -> None:
        self._open = _Step()
        self._unread: deque[_Step] = deque()
        self._losses_seen = 0
        #: The tensors that were not finite before any training, such as masks of -inf.
        self._exempt: WeakKeyDictionary[torch.nn.Module, set[str]] = WeakKeyDictionary()

    def on_train_begin(self, context: Context) -> None:
        self._open, self._unread = _Step(), deque()
        module = context.model.module
        if module not in self._exempt:
            self._exempt[module] = set(_non_finite_tensors(module))

    def on_batch_begin(self, context: Context) -> None:
        if context.mode == "train":
            self._losses_seen = 0

    def on_backward_end(self, context: Context) -> None:
        assert context.optimizer is not None
        settings = run_of(context).settings
        self._note_losses(context)
        step, self._open = self._open, _Step()
        if (
            settings.precision.name != "float16"
        ):  # whose scaler finds its scale by overflowing, and then skips
            step.gradient = _to_host(_gradients_are_finite(context.optimizer))
        if settings.device.type == "cuda":
            step.arrived = torch.cuda.current_stream(settings.device).record_event()
        self._unread.append(step)
        self._check_steps(context, leaving=_LAG.get(settings.device.type, 0))

    def on_batch_end(self, context: Context) -> None:
        if context.mode == "train":
            self._note_losses(context)

    def on_epoch_end(self, context: Context) -> None:
        self._check_steps(context, leaving=0)

    def _before_save(self, context: Context) -> None:
        self._check_steps(context, leaving=0)
        # A finite gradient can still overflow a weight. And a checkpoint holds every model.
        run = run_of(context)
        own = [
            f"{name!r} of {course.model.name!r}"
            for course in run.courses
            if (exempt := self._exempt.get(course.model.module)) is not None
            for name in _non_finite_tensors(course.model.module)
            if name not in exempt
        ]
        if first := next(chain(*run.settings.team.meet("checking the weights", own[:1])), None):
            _raise(context, f"{first} holds NaN or infinity after {context.step} optimizer steps")

    def _note_losses(self, context: Context) -> None:
        """An algorithm's updates step their optimizers within a batch, so its losses come in several lots."""
        record = record_of(context)
        number, indices = record.place
        batch = f"batch.epoch {context.epoch}, batch.step {number}, after {context.step} optimizer steps"
        for _, loss in record.losses[self._losses_seen :]:
            self._open.losses.append(_Loss(batch, indices, _to_host(_is_finite(loss))))
        self._losses_seen = len(record.losses)

    def _check_steps(self, context: Context, *, leaving: int) -> None:
        settings = run_of(context).settings
        while len(self._unread) > leaving:
            step = self._unread.popleft()
            if settings.team.anyone(not step.is_finite(), "checking a step's loss and gradient"):
                # A collate_fn or a stage of the user's may have put the samples in another order.
                in_order = core_of(settings.loaders["train"]).options.transforms_come_last
                own = step.suspects(settings.team.ranks.rank, in_order=in_order)
                _raise(context, _blame(settings.team.meet("naming the batch", own)))


class _Loss(NamedTuple):
    batch: str
    indices: Indices
    #: For each sample, or for the whole batch.
    finite: torch.Tensor


class _Suspects(NamedTuple):
    #: Those of this rank's batches whose loss is not finite, and all of them.
    by_loss: list[str]
    by_gradient: list[str]


@dataclass
class _Step:
    """What is known of one optimizer step on this rank. From a GPU, the tensors are on their way."""

    losses: list[_Loss] = field(default_factory=list)
    gradient: torch.Tensor | None = None
    arrived: torch.cuda.Event | None = None

    def is_finite(self) -> bool:
        if self.arrived is not None:
            self.arrived.synchronize()
        gradient = self.gradient is None or bool(self.gradient)
        return gradient and all(loss.finite.all() for loss in self.losses)

    def suspects(self, rank: int, *, in_order: bool) -> _Suspects:
        found = _Suspects([], [])
        for batch, indices, finite in self.losses:
            found.by_gradient.append(_describe(batch, rank, indices))
            if not finite.all():
                exact = in_order and finite.numel() == len(indices)
                guilty = indices[~finite.numpy().reshape(-1)] if exact else indices
                found.by_loss.append(_describe(batch, rank, guilty))
        return found


def _describe(batch: str, rank: int, indices: Indices) -> str:
    more = f" and {len(indices) - _SAMPLES_SHOWN:,} more" if len(indices) > _SAMPLES_SHOWN else ""
    return f"{batch}, on rank {rank}, samples {np.asarray(indices[:_SAMPLES_SHOWN]).tolist()}{more}"


def _blame(ranks: list[_Suspects]) -> str:
    by_loss = [each for rank in ranks for each in rank.by_loss]
    batches = list(dict.fromkeys(by_loss or (each for rank in ranks for each in rank.by_gradient)))
    more = f"; and in {len(batches) - _BATCHES_SHOWN} more" if len(batches) > _BATCHES_SHOWN else ""
    what = "the loss is NaN or infinite" if by_loss else "the loss is finite but its gradient is not"
    return f"{what} at {'; at '.join(batches[:_BATCHES_SHOWN])}{more}"


def _raise(context: Context, fault: str) -> None:
    folder = run_of(context).folder
    # An error that no one catches ends the job, and with it the last good checkpoint's write.
    folder.wait()
    kept = "" if folder.path is None else " The checkpoints are all from before that."
    raise FloatingPointError(
        f"Training of {context.model.name!r} has stopped: {fault}.{kept} Look at the data and at the step "
        "function's logarithms, roots and divisions, or lower the learning rate."
    )


def _is_finite(loss: Term) -> torch.Tensor:
    finite = loss.values.detach().isfinite()
    return finite | (loss.weight == 0)  # 0/0 is no fault in a batch that counts for nothing


def _gradients_are_finite(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    gradients = [held_values(each.grad) for each in parameters_of(optimizer) if each.grad is not None]
    # The largest magnitude passes NaN on, and unlike a sum of squares it cannot overflow.
    return torch.nn.utils.get_total_norm([each for each in gradients if each.numel()], math.inf).isfinite()


def _to_host(flags: torch.Tensor) -> torch.Tensor:
    return flags.to("cpu", non_blocking=flags.is_cuda)


def _non_finite_tensors(module: torch.nn.Module) -> Iterator[str]:
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        has_values = not (is_lazy(tensor) or tensor.is_meta)
        if has_values and (tensor.is_floating_point() or tensor.is_complex()):
            values = held_values(tensor)
            if not (values.float() if values.itemsize == 1 else values).isfinite().all():
                yield name
