"""The training loop: epochs, validation, stopping and saving, for one model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...pipeline._internal import hurry
from ...stages._internal import Delivery, core_of
from .._reporting import StageWatch
from .._state._course import Course, Limits, Phase
from .._team._random_state import preserved_random_state
from .._team._signals import Signals
from .._tournament import rounds_of
from ._descent import Algorithm, Descent
from ._evaluation import validate
from ._missing import refuse_missing_values
from ._setup import Setup, restart, resting_after

logger = logging.getLogger("headrace.trainer")


class Training:
    """One call of `Trainer.train`. It can be left between any two optimizer steps or phases of an epoch.

    What one rank alone may know (a stop, the time, a signal) acts only through a vote of all ranks.
    """

    def __init__(
        self, setup: Setup, course: Course, algorithm: Algorithm | None, limits: Limits, signals: Signals
    ) -> None:
        self._setup = setup
        self._course = course
        self._limits = limits
        self._signals = signals
        self._context = course.context
        self._model = course.model
        self._loader = setup.loaders["train"]
        self._team = setup.team
        self._descent = Descent(setup, course, algorithm)
        self._rounds = rounds_of(setup)
        # The outcome of the last vote.
        self._enough = self._signalled = False
        #: Whether the next batch begins a step, and some rank may have to wait for its share.
        self._may_wait = True

    def run(self) -> None:
        setup, course, context = self._setup, self._course, self._context
        context._stopping = self._rounds is not None and self._rounds.has_stopped
        resumed = setup.run.prepare_random_state()
        course.buffers.take_leaders(self._team)
        self._confer()
        if self._finished() or self._limits.passed(course):
            if self._team.leads:
                logger.info("%r is at its limit already, at step %d.", self._model.name, context.step)
            return
        self._begin(resumed)
        with torch.enable_grad(), resting_after(self._loader):
            with closing(self._descent):
                self._train_epochs()
            setup.reporter.collect_stages()
            course.buffers.take_leaders(self._team)
            if self._finished():
                setup.call("on_train_end", context)
        setup.run.folder.wait()  # this save keeps no interval, so following another closely is no fault
        self._save()
        setup.run.note_held_weights(course)

    def _train_epochs(self) -> None:
        with closing(self._setup.reporter.watch(self._loader, self._context)) as watch:
            self._confer()
            while not (self._finished() or self._signalled):
                if self._round_is_due():  # a signal came before it
                    self._play_and_save(save=False)
                elif self._course.epoch_is_closing:
                    self._end_epoch()
                else:
                    self._train_epoch(watch)
                self._confer()

    def _train_epoch(self, watch: StageWatch) -> None:
        setup, course, context = self._setup, self._course, self._context
        if course.phase == Phase.BEGIN:
            context._metrics = setup.new_metrics(context)
            setup.call("on_epoch_begin", context)
            course.phase = Phase.BATCHES
            if self._team.confer([context._stopping], "beginning an epoch")[0]:
                return
        if self._loader.state_dict() != course.position:  # an evaluation has used the same loader
            self._rewind_loader()
        with (
            setup.reporter.following(
                context, watch, core_of(self._loader).steps, epoch=context.epoch + 1
            ) as report,
            setup.deliveries(self._loader) as deliveries,
        ):
            delivery = None
            for delivery in self._unless_stuck(deliveries):
                if window_ends := self._descent.train_batch(delivery):
                    self._count_step(delivery)
                setup.call("on_batch_end", context)
                report(delivery.step + 1)
                if window_ends:
                    self._after_step(ends_epoch=delivery.last)
                    if self._should_leave() and not delivery.last:
                        break
        if delivery is None and self._signalled:
            return
        if delivery is None:
            self._end_without_batches()
        context._metrics.complete()
        refuse_missing_values(self._loader, context)

    def _unless_stuck(self, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
        """No rank begins a step before all have their batch, so the last can be saved if one never does."""
        self._may_wait = True
        while True:
            if self._may_wait:
                delivery, gave_up = self._signals.next_unless_stuck(deliveries)
                if self._team.vote([gave_up], "waiting for every rank's batch")[0]:
                    self._signalled = True
                    hurry()
                    return
            else:
                delivery = next(deliveries, None)
            if delivery is None:
                return
            self._may_wait = False
            yield delivery

    def _end_without_batches(self) -> None:
        """A stream that was resumed in mid-epoch may turn out to have no more."""
        assert self._course.position is not None
        if self._course.position["step"] == 0:
            raise ValueError(
                f"The stream gave no samples for epoch {self._context.epoch + 1}. A generator can be read "
                "only once: pass an object whose __iter__ starts anew, or train for fewer epochs."
            )
        self._course.position, self._course.phase = self._loader.state_dict(), Phase.COUNT

    def _after_step(self, *, ends_epoch: bool) -> None:
        setup = self._setup
        own = (
            *self._reasons_to_leave(),
            setup.run.folder.due_after_step(self._context.step),
            setup.reporter.wants_stages,
            self._descent.layout_is_stale(),
            not (core_of(self._loader).next_is_ready or ends_epoch),
        )
        *reasons, save, collect, stale, self._may_wait = self._team.vote(own, "ending a step")
        self._accept(reasons)
        if stale or ends_epoch:  # the epoch's hooks come next
            self._descent.doubt_layout()
        if collect:
            setup.reporter.collect_stages()
        if save or self._rounds is not None:
            self._play_and_save(save=save)

    def _play_and_save(self, *, save: bool) -> None:
        if self._rounds is not None and self._round_is_due() and not self._signalled:
            adopted = self._rounds.play(self._course)
            self._signalled, save = adopted is None, save or bool(adopted)
        if save and not self._should_leave():
            self._save()

    def _round_is_due(self) -> bool:
        return self._rounds is not None and self._rounds.is_due(self._context)

    def _save(self) -> None:
        self._setup.call("_before_save", self._context)
        self._setup.run.save()

    def _count_step(self, delivery: Delivery) -> None:
        if self._model.scheduler is not None and self._model.schedule_by == "step":
            self._model.scheduler.step()
        self._context.step += 1
        self._context._metrics.commit()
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
            validated = validate(setup, validation, course.buffers, self._signals)
            context._stopping |= validation._stopping
        if validated is None:
            return
        self._schedule_epoch(validated)
        course.phase = Phase.BEGIN
        setup.call("on_epoch_end", context)
        self._confer()
        if not self._should_leave() and setup.run.folder.due_after_epoch(context.epoch):
            self._save()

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
        self._model._holds = None
        self._course.buffers.take_own()
        self._context._metrics.roll_back()
        so_far, self._context._metrics = self._context._metrics.state_dict(), setup.new_metrics(self._context)
        self._context._metrics.load_state_dict(so_far)
        self._model._enter_train_mode()
        # The saved random state already follows what this hook drew in the first launch.
        with preserved_random_state(setup.device) if resumed else nullcontext():
            setup.call("on_train_begin", self._context)
        setup.run.check_saveable(self._model)

    def _rewind_loader(self) -> None:
        if self._course.position is None:
            restart(self._loader)
            self._course.position = self._loader.state_dict()
        else:
            self._loader.load_state_dict(self._course.position)

    def _reasons_to_leave(self) -> tuple[bool, bool, bool]:
        return (
            self._context._stopping,
            self._limits.reached(self._context),
            self._signals.received is not None,
        )

    def _confer(self) -> None:
        self._accept(self._team.confer(self._reasons_to_leave(), f"training at step {self._context.step}"))

    def _accept(self, reasons: Sequence[bool]) -> None:
        stopping, at_limit, self._signalled = reasons
        self._enough = stopping or at_limit
        if stopping:
            self._context._stopping = True

    def _finished(self) -> bool:
        """Whatever the limits, an epoch whose batches are done is ended, and a due round is played."""
        return self._enough and not (self._course.epoch_is_closing or self._round_is_due())

    def _should_leave(self) -> bool:
        """Then no save is due but the last, so that a run never looks finished before `on_train_end`."""
        return self._enough or self._signalled
