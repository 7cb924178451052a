"""Training on one batch: the algorithm's updates, each a forward pass, a backward pass and a step."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

import torch

from ...stages._internal import Delivery
from .._layouts._gradients import Sums
from .._layouts._optimizers import parameters_of
from .._layouts._parts import Parts
from .._model._model import Step, model_core
from .._resuming._run_state import RunState
from .._state._context import Context
from .._state._course import Course
from ._forward import Forward, Share, Terms
from ._window import Window


class Update(Protocol):
    def __call__(self, step: Step | None = None, optimizer: str | None = None) -> None: ...


Algorithm = Callable[[Context, Update], None]


class Descent:
    """Lives for one call of `train`. Each optimizer has a window of its own."""

    def __init__(self, course: Course, run: RunState, algorithm: Algorithm | None) -> None:
        settings = run.settings
        self._course = course
        self._settings = settings
        self._hooks, self._finite = run.hooks, run.finite
        self._algorithm = algorithm
        self._context, self._record, self._team = course.context, course.record, settings.team
        core = model_core(course.model)
        self._parts, self._layout, self._objective = core.parts, core.layout, core.objective
        self._forward = Forward(course.context, settings, training=True)
        self._windows: dict[str | None, Window] = {}
        #: The sums over ranks, of the windows that have any.
        self._sums: list[Sums] = []
        self._batches = 0
        self._saw_epoch_begin = self._warned_of_freezing = False
        # An algorithm may leave an optimizer out of the first steps, and float16 often skips them.
        if algorithm is not None or settings.precision.name == "float16":
            core.parts.note_optimizer_has_stepped()
        core.weights.forget_loads()  # training moves on from them

    def train_batch(self, delivery: Delivery) -> bool:
        """Train on the context's batch. Whether that has ended an optimizer step."""
        self._batches += 1
        last = delivery.last or self._batches == self._settings.accumulate
        self._record.losses, self._record.place = [], (delivery.step, delivery.indices)
        share = self._forward.share(delivery.size)
        if self._algorithm is None:
            terms = self._forward.terms(share, self._context.model.step)
            self._forward.count(share, terms)
            window = self._window(None)
            if not self._warned_of_freezing and window.is_frozen:
                self._report_all_frozen()
            self._backward(window, "loss", share, terms, last=last)
        else:
            self._run_algorithm(self._algorithm, share, last=last)
            self._refuse_idle_epoch(delivery)
        self._record.metrics.end_batch()
        if last:
            for window in self._windows.values():
                self._step(window)
            self._batches = 0
        return last

    def layout_is_stale(self) -> bool:
        return any(sums.layout_is_stale() for sums in self._sums)

    def doubt_layout(self) -> None:
        """Some rank may have frozen or unfrozen a parameter."""
        for sums in self._sums:
            sums.doubt()

    def close(self) -> None:
        for sums in self._sums:
            sums.close()

    def _run_algorithm(self, algorithm: Algorithm, share: Share, *, last: bool) -> None:
        values: Terms = {}

        def update(step: Step | None = None, optimizer: str | None = None) -> None:
            if not (step is None or callable(step)):
                raise TypeError(
                    f"update was given {step!r}. Pass the step function first, and then the optimizer's name."
                )
            window, loss = self._window(optimizer), "loss" if optimizer is None else f"{optimizer}_loss"
            with nullcontext() if optimizer is None else _only(window.optimizer, self._parts):
                terms = self._forward.terms(share, step or self._context.model.step)
                for name, term in (terms or {}).items():
                    values[loss if name == "loss" else name] = term.detached()
                self._backward(window, loss, share, terms, last=last)
            if last:
                self._step(window)

        algorithm(self._context, update)
        self._forward.count(share, values if share.size else None)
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
        fault = f"All the optimizer's weights of {self._parts.name!r} are frozen, so the loss has no gradient"
        if self._context.step == 0:
            raise ValueError(f"{fault} and training would change nothing. Unfreeze some.")
        self._warned_of_freezing = True
        message = "%s. From step %d on, none changes until it is unfrozen."
        self._team.log(logging.WARNING, message, fault, self._context.step)

    def _backward(self, window: Window, name: str, share: Share, terms: Terms | None, *, last: bool) -> None:
        if self._layout.coupled and terms is not None and "loss" in terms:
            terms = {**terms, "loss": self._layout.tied(terms["loss"])}
        window.add(terms, last=last)
        if terms is not None and not share.borrowed:
            self._record.losses.append((name, terms["loss"]))
            self._finite.note_loss(self._context, terms["loss"])

    def _step(self, window: Window) -> None:
        if not window.batches:
            return
        context = self._context
        window.close()
        self._team.settle()  # the ranks have just met, so this costs no waiting
        self._objective.add_penalty_gradient(self._layout, window.optimizer)
        context.optimizer = window.optimizer
        self._hooks.call("on_backward_end", context)
        context.optimizer = None
        self._finite.check_step(context, window.optimizer, window.scaler)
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
        optimizer, layout = self._parts.optimizer_named(name), self._layout
        others = list(self._parts.module.parameters()) if name is None else []
        sums = layout.new_sums(lambda: [*others, *parameters_of(optimizer)])
        scaler = self._course.scaler(name, self._settings.precision)
        if scaler is not None and layout.coupled:
            raise ValueError(
                "precision='float16' needs every rank to see an overflow, but this model's ranks hold "
                "different weights. Pass precision='bfloat16'."
            )
        if sums is not None:
            self._sums.append(sums)
        return Window(optimizer, sums, scaler, self._team if layout.coupled else None)


@contextmanager
def _only(optimizer: torch.optim.Optimizer, parts: Parts) -> Iterator[None]:
    """Keep gradients away from the parameters of other optimizers."""
    own = set(parameters_of(optimizer))
    # An optimizer may also hold tensors from outside the module, such as a learned temperature.
    everything = parts.parameters(training=True).values()
    paused = [each for each in everything if each.requires_grad and each not in own]
    for parameter in paused:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in paused:
            parameter.requires_grad_(True)
