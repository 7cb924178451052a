"""One pass over a loader that leaves training as it found it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...stages._internal import Delivery
from .._layouts._layout import Layout
from .._layouts._parts import eval_mode
from .._layouts._replicas import Buffers
from .._model._model import model_core
from .._reporting import Reporter
from .._state._callback import Hooks, overrides
from .._state._context import Context, record_of
from .._state._settings import Settings
from .._team._random_state import derived_seed, preserved_random_state, seed_torch
from .._team._signals import Signals
from .._team._team import Poll
from ._forward import Forward, Share
from ._intake import Intake

#: What is done with each batch.
Work = Callable[[Forward, Share, Delivery], None]

#: The hooks that run before an evaluation's last batch is done.
_EARLY_HOOKS = ("on_evaluate_begin", "on_batch_begin", "on_batch_end")


class Evaluator:
    """A trainer's passes in eval mode. All ranks call each method together."""

    def __init__(
        self, settings: Settings, intakes: Mapping[str, Intake], hooks: Hooks, reporter: Reporter
    ) -> None:
        self.team = settings.team
        self.intakes = intakes
        self._settings = settings
        self._hooks = hooks
        self._reporter = reporter

    def unobserved(self) -> "Evaluator":
        """One whose passes no callback and no log hears of."""
        silent = Reporter(None, self.team, progress=False)
        return Evaluator(self._settings, self.intakes, Hooks(self._hooks.trainer, ()), silent)

    def evaluate(
        self, context: Context, buffers: Buffers, signals: Signals, limit: int | None, *, logged: bool
    ) -> dict[str, Any] | None:
        """The result over the mode's loader, or its first `limit` batches. On a signal, None."""
        # Ranks wait for each other after each batch only if a callback may have called `stop`.
        may_stop = not self.team.several or self._hooks.has(*_EARLY_HOOKS)
        with buffers.as_leaders(self.team), self.evaluating(context):
            if not self._measure(context, signals, "evaluating", limit, may_stop=may_stop):
                return None
            self.finish(context, logged=logged)
            return context.metrics

    def validate(self, context: Context, buffers: Buffers, signals: Signals) -> dict[str, Any] | None:
        """Evaluate in full; or, on a signal, return None with everything as if it had not begun."""
        with self._reporter.evaluating(context), buffers.as_leaders(self.team):
            undo = self._undo_callbacks(model_core(context.model).layout)
            with self.evaluating(context):
                if not self._measure(context, signals, "validating", None, may_stop=False):
                    undo()
                    return None
                self.finish(context, logged=True)
                return context.metrics

    @contextmanager
    def evaluating(self, context: Context) -> Iterator[None]:
        record, core, device = record_of(context), model_core(context.model), self._settings.device
        record.metrics = core.new_metrics(self.team, device, watched=self._hooks.see_batches)
        record.stopping = False
        with (
            self._reporter.evaluating(context),
            eval_mode(context.model.module),
            torch.no_grad(),
            preserved_random_state(device),
        ):
            # A step that draws random numbers gets the same ones each time, whatever ran before.
            seed_torch(derived_seed(self._settings.seed, self.team.ranks.rank), device)
            self._hooks.call("on_evaluate_begin", context)
            yield

    def run(
        self,
        context: Context,
        intake: Intake,
        work: Work,
        signals: Signals,
        doing: str,
        limit: int | None = None,
        *,
        may_stop: bool = False,
    ) -> bool:
        """Work through the loader's first epoch. False on a signal: the caller must then drop what it has."""
        team, reporter, record = self.team, self._reporter, record_of(context)
        forward, signalled = Forward(context, self._settings, training=False), Poll(team, doing)
        total, done = min(filter(None, (limit, intake.core.steps)), default=None), 0
        intake.restart()
        # A rank may be a few batches ahead, so the waits that follow its last are the watch's too.
        with intake.resting_after(), closing(reporter.watch(intake.loader, context)) as watch:
            with (
                reporter.following(context, watch, total, epoch=context.epoch) as report,
                intake.open(reporter.log.sheet, signals) as batches,
            ):
                # A rank that gives up a stream cannot know for how many batches the others go on.
                batches.may_give_up = signals.listening and not (team.several and intake.core.steps is None)
                for done, delivery in enumerate(batches.padded(total), 1):
                    context.batch = delivery.batch
                    if not batches.gave_up:
                        self._hooks.call("on_batch_begin", context)
                    work(forward, forward.share(delivery.size), delivery)
                    record.metrics.end_batch()
                    record.metrics.commit()
                    if not batches.gave_up:
                        self._hooks.call("on_batch_end", context)
                    report(done)
                    if signalled.cast(signals.received is not None) or done == limit:
                        break
                    if may_stop and team.anyone(record.stopping, doing):
                        break
            if not done:
                raise ValueError(
                    f"The {context.mode!r} stream gave no samples, so there is nothing to evaluate. A "
                    "generator can be read only once: pass an object whose __iter__ starts anew."
                )
            if signalled.result():
                return False
            record.metrics.complete()
        return True

    def finish(self, context: Context, *, logged: bool) -> None:
        self._reporter.finished(context, logged=logged)
        self._reporter.log.collect()
        self._hooks.call("on_evaluate_end", context)

    def _measure(
        self, context: Context, signals: Signals, doing: str, limit: int | None, *, may_stop: bool
    ) -> bool:
        def count(forward: Forward, share: Share, _: Delivery) -> None:
            forward.count(share, forward.terms(share, context.model.step))

        intake = self.intakes[context.mode]
        if whole := self.run(context, intake, count, signals, doing, limit, may_stop=may_stop):
            intake.refuse_missing_values(context)
        return whole

    def _undo_callbacks(self, layout: Layout) -> Callable[[], None]:
        """A function that takes back what they did in an unfinished validation, which a resume repeats."""
        states = [
            (callback, copy_to_host(callback.state_dict()))
            for callback in self._hooks.stateful().values()
            if any(overrides(callback, hook) for hook in _EARLY_HOOKS)
        ]
        # Such a callback may swap in other weights, a moving average for one, until on_evaluate_end.
        weights = copy_to_host(layout.module_state()) if self._hooks.has("on_evaluate_begin") else None

        def undo() -> None:
            for callback, state in states:
                callback.load_state_dict(state)
            if weights is not None:
                layout.load_module_state(weights)

        return undo


def copy_to_host(value: Any) -> Any:
    tensors = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))
    return copy.deepcopy(value, {id(each): each.detach().to("cpu", copy=True) for each in tensors})
