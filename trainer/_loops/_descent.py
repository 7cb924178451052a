"""Training on one batch: the algorithm's updates, each a forward pass, a backward pass and a step."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Protocol

import torch

from ...stages._internal import Delivery
from .._layouts import Sums
from .._layouts._optimizers import parameters_of
from .._metrics._values import Term
from .._model._model import Model
from .._resuming._model_state import note_optimizer_has_stepped
from .._state._context import Context
from .._state._course import Course
from ._forward import Share, Step, begin_batch, count, run_step
from ._setup import Setup
from ._window import Window

logger = logging.getLogger("headrace.trainer")


class Update(Protocol):
    def __call__(self, step: Step | None = None, optimizer: str | None = None) -> None: ...


Algorithm = Callable[[Context, Update], None]


class Descent:
    """Lives for one call of `train`. Each optimizer has a window of its own."""

    def __init__(self, setup: Setup, course: Course, algorithm: Algorithm | None) -> None:
        self._setup = setup
        self._course = course
        self._algorithm = algorithm
        self._context = course.context
        self._model = course.model
        self._layout = course.model._layout
        self._windows: dict[str | None, Window] = {}
        #: The sums over ranks, of the windows that have any.
        self._sums: list[Sums] = []
        self._batches = 0
        self._saw_epoch_begin = self._warned_of_freezing = False
        # An algorithm may leave an optimizer out of the first steps, and float16 often skips them.
        if algorithm is not None or setup.precision.name == "float16":
            note_optimizer_has_stepped(self._model)
        self._model.weights._loads.clear()  # training moves on from them

    def train_batch(self, delivery: Delivery) -> bool:
        """Whether the batch has ended an optimizer step."""
        setup, context = self._setup, self._context
        self._batches += 1
        last = delivery.last or self._batches == setup.accumulate
        context._losses, context._place = [], (delivery.step, delivery.indices)
        share = begin_batch(setup, context, delivery)
        if self._algorithm is None:
            terms = run_step(setup, context, share, self._model.step)
            count(context, share, terms)
            window = self._window(None)
            if not self._warned_of_freezing and window.is_frozen:
                self._report_all_frozen()
            self._backward(window, "loss", share, terms, last=last)
        else:
            self._run_algorithm(self._algorithm, share, last=last)
            self._refuse_idle_epoch(delivery)
        context._metrics.end_batch()
        if last:
            for window in self._windows.values():
                self._step(window)
            self._batches = 0
        return last

    def layout_is_stale(self) -> bool:
        return bool(self._sums) and any(sums.layout_is_stale() for sums in self._sums)

    def doubt_layout(self) -> None:
        """Some rank may have frozen or unfrozen a parameter."""
        for sums in self._sums:
            sums.in_doubt = True

    def close(self) -> None:
        for sums in self._sums:
            sums.close()

    def _run_algorithm(self, algorithm: Algorithm, share: Share, *, last: bool) -> None:
        values: dict[str, Term] = {}

        def update(step: Step | None = None, optimizer: str | None = None) -> None:
            if not (step is None or callable(step)):
                raise TypeError(
                    f"update was given {step!r}. Pass the step function first, and then the optimizer's name."
                )
            window, loss = self._window(optimizer), "loss" if optimizer is None else f"{optimizer}_loss"
            with nullcontext() if optimizer is None else _only(window.optimizer, self._model):
                terms = run_step(self._setup, self._context, share, step or self._model.step)
                for name, term in (terms or {}).items():
                    values[loss if name == "loss" else name] = term.detached()
                self._backward(window, loss, share, terms, last=last)
            if last:
                self._step(window)

        algorithm(self._context, update)
        count(self._context, share, values if share.size else None)
        if last:  # those that the algorithm has used in earlier batches only
            for window in self._windows.values():
                if window.batches:
                    window.add(None, last=True)

    def _refuse_idle_epoch(self, delivery: Delivery) -> None:
        self._saw_epoch_begin |= delivery.step == 0
        if delivery.last and self._saw_epoch_begin and not self._windows:
            raise ValueError(
                "The algorithm never called update in a whole epoch, so nothing was trained. Call "
                "update(step, optimizer) for each step that an optimizer should take."
            )

    def _report_all_frozen(self) -> None:
        fault = f"All the optimizer's weights of {self._model.name!r} are frozen, so the loss has no gradient"
        if self._context.step == 0:
            raise ValueError(f"{fault} and training would change nothing. Unfreeze some.")
        self._warned_of_freezing = True
        if self._setup.team.leads:
            logger.warning(
                "%s. From step %d on, none changes until it is unfrozen.", fault, self._context.step
            )

    def _backward(
        self, window: Window, name: str, share: Share, terms: dict[str, Term] | None, *, last: bool
    ) -> None:
        if self._layout.coupled and terms is not None and "loss" in terms:
            terms = {**terms, "loss": self._layout.tied(terms["loss"])}
        window.add(terms, last=last)
        if terms is not None and not share.borrowed:
            self._context._losses.append((name, terms["loss"]))

    def _step(self, window: Window) -> None:
        if not window.batches:
            return
        context = self._context
        window.close()
        self._setup.team.settle()  # the ranks have just met, so this costs no waiting
        self._model._objective.add_penalty_gradient(window.optimizer)
        context.optimizer = window.optimizer
        self._setup.call("on_backward_end", context)
        context.optimizer = None
        window.step()

    def _window(self, name: str | None) -> Window:
        if name not in self._windows:
            if self._windows and (name is None or None in self._windows):
                raise ValueError(
                    "The algorithm updates both a named optimizer and all at once, so they would clear each "
                    "other's gradients. Name the optimizer in every call of update, or in none."
                )
            self._windows[name] = self._new_window(name)
        return self._windows[name]

    def _new_window(self, name: str | None) -> Window:
        model = self._model
        optimizer, layout = model._optimizer_named(name), self._layout
        others = list(model.module.parameters()) if name is None else []
        sums = layout.new_sums(partial(_with_optimized, others, optimizer))
        scaler = self._course.scaler(name, self._setup.precision)
        if scaler is not None and layout.coupled:
            raise ValueError(
                "precision='float16' needs every rank to see an overflow, but this model's ranks hold "
                "different weights. Pass precision='bfloat16'."
            )
        if sums is not None:
            self._sums.append(sums)
        return Window(optimizer, sums, scaler, self._setup.team if layout.coupled else None)


def _with_optimized(others: list[torch.nn.Parameter], optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [*others, *parameters_of(optimizer)]


@contextmanager
def _only(optimizer: torch.optim.Optimizer, model: Model) -> Iterator[None]:
    """Keep gradients away from the parameters of other optimizers."""
    own = set(parameters_of(optimizer))
    # An optimizer may also hold tensors from outside the module, such as a learned temperature.
    everything = _with_optimized(list(model.module.parameters()), model._optimizer_named(None))
    paused = [each for each in everything if each.requires_grad and each not in own]
    for parameter in paused:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in paused:
            parameter.requires_grad_(True)
