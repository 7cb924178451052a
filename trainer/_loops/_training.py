"""The training loop: epochs, validation, stopping and saving, for one model."""

import logging
from contextlib import closing, nullcontext
from typing import NamedTuple

import torch

from ...stages._internal import Delivery
from .._layouts._schedulers import advance, follows_loss
from .._metrics._means import Metrics
from .._model._model import model_core
from .._reporting import Reporter, StageWatch
from .._resuming._run_state import RunState
from .._state._context import Context, record_of
from .._state._course import Course, Limits, Phase, Validation
from .._team._random_state import preserved_random_state
from .._team._signals import Signals
from ._descent import Descent
from ._evaluation import Evaluator
from ._intake import Batches


class Interlude:
    """What training pauses for between two steps, such as a tournament's round. Here, nothing."""

    #: Whether it knows that a callback has stopped this call of `train` in an earlier launch.
    has_stopped = False

    def is_due(self, context: Context) -> bool:
        """The same on all ranks. While it holds, training does not end, whatever its limits."""
        return False

    def play(self, course: Course) -> bool | None:
        """Whether the model has changed, and must be saved. None if a signal has put it off."""
        return False


class _Vote(NamedTuple):
    """What one rank alone may know. Each holds for all ranks if it holds for any."""

    stopping: bool
    at_limit: bool
    signalled: bool
    # Only after an optimizer step:
    save: bool = False
    report: bool = False
    layout_is_stale: bool = False
    batch_is_late: bool = False


class Training:
    """One call of `Trainer.train`. It can be left between any two optimizer steps or phases of an epoch."""

    def __init__(
        self,
        run: RunState,
        course: Course,
        descent: Descent,
        evaluator: Evaluator,
        reporter: Reporter,
        limits: Limits,
        signals: Signals,
        interlude: Interlude,
    ) -> None:
        self._run, self._hooks, self._team = run, run.hooks, run.settings.team
        self._course, self._context, self._record = course, course.context, course.record
        self._core = model_core(course.model)
        self._descent = descent
        self._evaluator = evaluator
        self._intake = evaluator.intakes["train"]
        self._reporter = reporter
        self._limits = limits
        self._signals = signals
        self._interlude = interlude
        # The outcome of the last vote.
        self._enough = self._signalled = False

    def run(self) -> None:
        if not self._begin():
            return
        with torch.enable_grad(), self._intake.resting_after():
            watch = self._reporter.watch(self._intake.loader, self._context)
            with closing(self._descent), closing(watch):
                self._loop(watch)
            self._end()
        self._run.folder.wait()  # this save keeps no interval, so following another closely is no fault
        self._run.save(self._context)
        self._run.note_held_weights(self._course)

    # The loop.

    def _loop(self, watch: StageWatch) -> None:
        self._confer()
        while not (self._finished() or self._signalled):
            if self._interlude.is_due(self._context):  # a signal came before it
                self._pause(save=False)
            elif self._course.epoch_is_closing:
                self._end_epoch()
            elif self._owes_validation():
                self._validate()
            elif self._course.phase == Phase.BATCHES or self._begin_epoch():
                self._train_epoch(watch)
            self._confer()

    def _train_epoch(self, watch: StageWatch) -> None:
        context, hooks, intake, reporter = self._context, self._hooks, self._intake, self._reporter
        if intake.loader.state_dict() != self._course.position:  # an evaluation has used the same loader
            self._rewind_loader()
        delivery = None
        with (
            reporter.following(context, watch, intake.core.steps_now, epoch=context.epoch + 1) as report,
            intake.open(reporter.log.sheet, self._signals, voters=self._team) as batches,
        ):
            for delivery in batches:
                context.batch = delivery.batch
                hooks.call("on_batch_begin", context)
                if stepped := self._descent.train_batch(delivery):
                    self._count_step(delivery)
                hooks.call("on_batch_end", context)
                report(delivery.step + 1)
                if stepped:
                    self._after_step(batches, ends_epoch=delivery.last)
                    if self._should_leave() and not delivery.last:
                        break
        self._signalled |= batches.gave_up
        self._after_batches(got_any=delivery is not None)

    # Its parts, in the order in which they run.

    def _begin(self) -> bool:
        """Whether there is anything to do."""
        context, record, course = self._context, self._record, self._course
        record.stopping = self._interlude.has_stopped
        resumed = self._run.prepare_random_state()
        course.buffers.take_leaders(self._team)
        self._confer()
        if self._finished() or self._limits.passed(course):
            message = "%r is at its limit already, at step %d."
            self._team.log(logging.INFO, message, course.model.name, context.step)
            return False
        self._rewind_loader()
        self._reporter.rewind(course)
        self._core.holds = None
        self._run.finite.begin(course.model.module)
        course.buffers.take_own()
        record.metrics.roll_back()
        so_far, record.metrics = record.metrics.state_dict(), self._new_metrics()
        record.metrics.load_state_dict(so_far)
        self._core.parts.enter_train_mode()
        # The saved random state already follows what this hook drew in the first launch.
        with preserved_random_state(self._run.settings.device) if resumed else nullcontext():
            self._hooks.call("on_train_begin", context)
        self._run.check_saveable(course.model)
        return True

    def _begin_epoch(self) -> bool:
        """Whether its batches follow: a callback may stop training here."""
        self._record.metrics = self._new_metrics()
        self._hooks.call("on_epoch_begin", self._context)
        self._course.phase = Phase.BATCHES
        return not self._team.confer([self._record.stopping], "beginning an epoch")[0]

    def _count_step(self, delivery: Delivery) -> None:
        parts, every = self._core.parts, self._run.settings.validate_every
        advance(parts.scheduler, counting=parts.schedule_by == "step")
        self._context.step += 1
        is_due = every is not None and self._context.step % every == 0
        self._course.validation = Validation.DUE if is_due else Validation.STALE
        self._record.metrics.commit()
        self._course.position = self._intake.loader.state_dict()
        if delivery.last:
            self._close_epoch()

    def _close_epoch(self) -> None:
        self._course.phase = Phase.COUNT
        if self._run.settings.validate_every is None:
            self._course.validation = Validation.DUE

    def _after_step(self, batches: Batches, *, ends_epoch: bool) -> None:
        own = _Vote(
            *self._reasons_to_leave(),
            save=self._run.folder.due_after_step(self._context.step),
            report=self._reporter.log.wants_collecting,
            layout_is_stale=self._descent.layout_is_stale(),
            batch_is_late=not (self._intake.core.next_is_ready or ends_epoch),
        )
        vote = _Vote._make(self._team.vote(own, "ending a step"))
        self._accept(vote)
        batches.may_give_up = vote.batch_is_late
        if vote.layout_is_stale or ends_epoch:  # the epoch's hooks come next
            self._descent.doubt_layout()
        if vote.report:
            self._reporter.log.collect()
        self._pause(save=vote.save)

    def _pause(self, *, save: bool) -> None:
        if self._interlude.is_due(self._context) and not self._signalled:
            changed = self._interlude.play(self._course)
            self._signalled, save = changed is None, save or bool(changed)
        is_due = self._course.validation == Validation.DUE and not self._course.epoch_is_closing
        if is_due and not self._signalled:
            self._validate()
            self._confer()
        if save and not self._should_leave():
            self._run.save(self._context)

    def _after_batches(self, *, got_any: bool) -> None:
        course = self._course
        if not got_any:
            if self._signalled:
                return
            assert course.position is not None
            if course.position["step"] == 0:
                raise ValueError(
                    f"The stream gave no samples for epoch {self._context.epoch + 1}. A generator can be "
                    "read only once: pass an object whose __iter__ starts anew, or train for fewer epochs."
                )
            # A stream that was resumed in mid-epoch has turned out to have no more.
            course.position = self._intake.loader.state_dict()
            self._close_epoch()
        self._record.metrics.complete()
        self._intake.refuse_missing_values(self._context)

    def _end_epoch(self) -> None:
        course, context = self._course, self._context
        if course.phase == Phase.COUNT:
            context.epoch += 1
            course.phase = Phase.END
            self._reporter.finished(context)
        if course.validation == Validation.DUE and not self._validate():
            return
        advance(self._core.parts.scheduler, counting=self._core.parts.schedule_by == "epoch")
        course.phase = Phase.BEGIN
        self._hooks.call("on_epoch_end", context)
        self._confer()
        if not self._should_leave() and self._run.folder.schedule.due_after_epoch(context.epoch):
            self._run.save(context)

    def _validate(self) -> bool:
        """False, on a signal. Only regular ones count, since where a call ends must not change the run."""
        course, scheduler = self._course, self._core.parts.scheduler
        if "validation" in self._evaluator.intakes:
            context = course.evaluation_context("validation", course.model)
            course.is_validating = True
            try:
                validated = self._evaluator.validate(context, course.buffers, self._signals)
            finally:
                course.is_validating = False
            if validated is None:
                return False
            self._record.stopping |= record_of(context).stopping
            if follows_loss(scheduler) and course.validation == Validation.DUE:
                if "loss" not in validated:
                    raise ValueError(
                        "Validation gave no 'loss' for ReduceLROnPlateau to follow. Return it from step in "
                        "eval mode too."
                    )
                advance(scheduler, counting=False, loss=validated["loss"])
        course.validation = Validation.DONE
        return True

    def _end(self) -> None:
        self._reporter.log.collect()
        self._course.buffers.take_leaders(self._team)
        if self._finished():
            self._hooks.call("on_train_end", self._context)

    def _new_metrics(self) -> Metrics:
        return self._core.new_metrics(self._team, self._run.settings.device, watched=self._hooks.see_batches)

    def _rewind_loader(self) -> None:
        course, intake = self._course, self._intake
        if (before := course.position) is None:
            intake.restart()
        else:
            intake.core.move(before)
        course.position = intake.loader.state_dict()
        if before and course.position["epoch"] > before["epoch"]:  # drop_last drops the rest at a new size
            self._close_epoch()

    # When to leave. A stop, the time and a signal act only through a vote of all ranks.

    def _reasons_to_leave(self) -> tuple[bool, bool, bool]:
        return self._record.stopping, self._limits.reached(self._context), self._signals.received is not None

    def _confer(self) -> None:
        doing = f"training at step {self._context.step}"
        self._accept(_Vote(*self._team.confer(self._reasons_to_leave(), doing)))

    def _accept(self, vote: _Vote) -> None:
        self._enough, self._signalled = vote.stopping or vote.at_limit, vote.signalled
        self._record.stopping |= vote.stopping

    def _finished(self) -> bool:
        """Whatever the limits, a full epoch is ended, a due interlude played and the last step validated."""
        owes = self._course.epoch_is_closing or self._interlude.is_due(self._context)
        return self._enough and not (owes or self._owes_validation())

    def _owes_validation(self) -> bool:
        stands = self._course.validation
        return stands == Validation.DUE or (stands == Validation.STALE and self._enough)

    def _should_leave(self) -> bool:
        """Then no save is due but the last, so that a run never looks finished before `on_train_end`."""
        return self._enough or self._signalled
