"""The training loop: stochastic gradient descent on one model."""

import logging
from contextlib import closing, nullcontext

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..stages._batch import Delivery
from ._course import Course, Phase
from ._evaluation import validate
from ._limits import Limits
from ._metrics import Metrics
from ._objective import Window
from ._random_state import preserved_random_state
from ._reporter import StageWatch
from ._setup import Setup, restart
from ._signals import Signals

logger = logging.getLogger("headrace.trainer")


class Training:
    """One call of `Trainer.train`. It can be left between any two optimizer steps or phases of an epoch."""

    def __init__(
        self, setup: Setup, course: Course, optimizer: torch.optim.Optimizer, limits: Limits, signals: Signals
    ) -> None:
        self._setup = setup
        self._course = course
        self._optimizer = optimizer
        self._limits = limits
        self._signals = signals
        self._context = course.context
        self._model = course.model
        self._loader = setup.loaders["train"]
        self._window = Window(optimizer)

    def run(self) -> None:
        setup, course, context = self._setup, self._course, self._context
        context._stopping = False
        resumed = setup.run.prepare_random_state()
        if self._finished() or self._limits.passed(course):
            logger.info("%r is at its limit already, at step %d.", self._model.name, context.step)
            return
        self._begin(resumed)
        with torch.enable_grad(), closing(self._loader):
            with closing(setup.reporter.watch(self._loader, context)) as watch:
                while not (self._finished() or self._signals.received):
                    if course.epoch_is_closing:
                        self._end_epoch()
                    else:
                        self._train_epoch(watch)
            if self._finished():
                setup.call("on_train_end", context)
        setup.run.save_last(course)

    def _train_epoch(self, watch: StageWatch) -> None:
        setup, course, context = self._setup, self._course, self._context
        if course.phase == Phase.BEGIN:
            context._metrics = Metrics()
            setup.call("on_epoch_begin", context)
            course.phase = Phase.BATCHES
            if context._stopping:
                return
        if self._loader.state_dict() != course.position:  # an evaluation has used the same loader
            self._rewind_loader()
        with (
            setup.reporter.following(context, watch, len(self._loader), epoch=context.epoch + 1) as report,
            setup.deliveries(self._loader) as deliveries,
        ):
            for delivery in deliveries:
                self._window.add(setup.forward(context, delivery))
                window_ends = delivery.last or self._window.batches == setup.accumulate
                if window_ends:
                    self._update_weights(delivery)
                setup.call("on_batch_end", context)
                report(delivery.step + 1)
                if not window_ends:
                    continue
                if self._should_leave():
                    if not delivery.last:
                        break
                elif setup.run.due_after_step(context):
                    setup.run.save()

    def _update_weights(self, delivery: Delivery) -> None:
        self._window.close()
        self._setup.call("on_backward_end", self._context)
        self._optimizer.step()
        if self._model.scheduler is not None and self._model.schedule_by == "step":
            self._model.scheduler.step()
        self._context.step += 1
        self._course.position = self._loader.state_dict()
        if delivery.last:
            self._course.phase = Phase.COUNT

    def _end_epoch(self) -> None:
        setup, course, context = self._setup, self._course, self._context
        if course.phase == Phase.COUNT:
            context.epoch += 1
            course.phase = Phase.END
            setup.reporter.finished(context)
        validated: dict[str, float] | None = {}
        if "validation" in setup.loaders:
            validation = course.evaluation_context("validation", self._model)
            validated = validate(setup, validation, self._signals)
            context._stopping |= validation._stopping
        if validated is None:
            return
        self._schedule_epoch(validated)
        course.phase = Phase.BEGIN
        setup.call("on_epoch_end", context)
        if not self._should_leave() and setup.run.due_after_epoch(context):
            setup.run.save()

    def _schedule_epoch(self, validated: dict[str, float]) -> None:
        scheduler = self._model.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            if "loss" not in validated:
                raise ValueError(
                    "Validation gave no 'loss' for ReduceLROnPlateau to follow. Return it from step in eval "
                    "mode too."
                )
            scheduler.step(validated["loss"])
        elif scheduler is not None and self._model.schedule_by == "epoch":
            scheduler.step()

    def _begin(self, resumed: bool) -> None:
        setup = self._setup
        self._rewind_loader()
        setup.reporter.rewind(self._course)
        setup.run.begin_training(self._model)
        # A module in train mode may have parts that were put in eval mode on purpose.
        if not self._model.module.training:
            self._model.module.train()
        # The saved random state already follows what this hook drew in the first launch.
        with preserved_random_state(setup.device) if resumed else nullcontext():
            setup.call("on_train_begin", self._context)

    def _rewind_loader(self) -> None:
        if self._course.position is None:
            restart(self._loader)
            self._course.position = self._loader.state_dict()
        else:
            self._loader.load_state_dict(self._course.position)

    def _enough(self) -> bool:
        return self._context._stopping or self._limits.reached(self._context)

    def _finished(self) -> bool:
        """An epoch whose batches are all done is validated and ended, whatever the limits."""
        return self._enough() and not self._course.epoch_is_closing

    def _should_leave(self) -> bool:
        """Then no save is due but the last, so that a run never looks finished before `on_train_end`."""
        return self._enough() or self._signals.received is not None
