"""One pass over a loader that leaves training as it found it."""

import copy
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from ...stages import Loader
from ...stages._internal import Delivery, core_of
from .._eval_mode import eval_mode
from .._layouts import Layout
from .._layouts._replicas import Buffers
from .._state._callback import overrides, stateful_callbacks
from .._state._context import Context
from .._team._random_state import derived_seed, preserved_random_state, seed_torch
from .._team._signals import Signals
from .._team._team import Poll
from ._forward import Share, begin_batch, count, run_step
from ._missing import refuse_missing_values
from ._setup import Setup, restart, resting_after
from ._stuck import until_stuck

#: The hooks that run before an evaluation's last batch is done.
_EARLY_HOOKS = ("on_evaluate_begin", "on_batch_begin", "on_batch_end")


def evaluate(
    setup: Setup, context: Context, buffers: Buffers, batches: int | None, signals: Signals
) -> dict[str, Any] | None:
    """The result; or, on a signal, None with nothing logged."""
    signalled = Poll(setup.team, "evaluating")
    # Ranks wait for each other after each batch only if a callback may have called `stop`.
    may_stop = not setup.team.several or setup.has_hook(*_EARLY_HOOKS)
    with on_leaders_buffers(setup, buffers), evaluating(setup, context):
        with closing(_batches(setup, context, batches, signals)) as steps:
            for done in steps:
                if signalled.cast(signals.received is not None) or done == batches:
                    break
                if may_stop and setup.team.vote([context._stopping], "evaluating")[0]:
                    break
        return None if signalled.result() else _finish(setup, context)


def validate(setup: Setup, context: Context, buffers: Buffers, signals: Signals) -> dict[str, Any] | None:
    """Evaluate in full; or, on a signal, return None with everything as if it had not begun."""
    with on_leaders_buffers(setup, buffers):
        undo = _undo_callbacks(setup, context.model._layout)
        signalled = Poll(setup.team, "validating")
        with evaluating(setup, context):
            with closing(_batches(setup, context, None, signals)) as steps:
                for _ in steps:
                    if signalled.cast(signals.received is not None):
                        break
            if signalled.result():
                undo()
                return None
            return _finish(setup, context)


@contextmanager
def on_leaders_buffers(setup: Setup, buffers: Buffers) -> Iterator[None]:
    were_own = buffers.are_own
    buffers.take_leaders(setup.team)
    try:
        yield
    finally:
        if were_own:
            buffers.take_own()


@contextmanager
def evaluating(setup: Setup, context: Context) -> Iterator[None]:
    context._metrics, context._stopping = setup.new_metrics(context), False
    with eval_mode(context.model.module), torch.no_grad(), preserved_random_state(setup.device):
        # A step that draws random numbers gets the same ones each time, whatever ran before.
        seed_torch(derived_seed(setup.seed, setup.team.ranks.rank), setup.device)
        setup.call("on_evaluate_begin", context)
        yield


def _batches(
    setup: Setup, context: Context, limit: int | None, signals: Signals
) -> Generator[int, None, None]:
    """Evaluate the loader's first epoch, and yield the number of batches done after each."""

    def work(share: Share, _: Delivery) -> None:
        count(context, share, run_step(setup, context, share, context.model.step, training=False))

    return each_batch(setup, context, setup.loaders[context.mode], limit, work, signals)


def each_batch(
    setup: Setup,
    context: Context,
    loader: Loader,
    limit: int | None,
    work: Callable[[Share, Delivery], None],
    signals: Signals,
) -> Generator[int, None, None]:
    """After a signal it may yield without a batch, so the caller must then drop what it has."""
    reporter, unheard = setup.reporter, replace(setup, callbacks=())
    # A rank that gives up a stream cannot know for how many batches the others go on.
    may_give_up = signals.listening and not (setup.team.several and core_of(loader).steps is None)
    restart(loader)
    total = min(filter(None, (limit, core_of(loader).steps)), default=None)
    with (
        resting_after(loader),
        closing(reporter.watch(loader, context)) as watch,
        reporter.following(context, watch, total, epoch=context.epoch) as report,
        setup.deliveries(loader) as deliveries,
    ):
        done = 0
        taken = until_stuck(deliveries, signals, total) if may_give_up else ((x, True) for x in deliveries)
        for done, (delivery, real) in enumerate(taken, 1):
            heard = setup if real else unheard
            work(begin_batch(heard, context, delivery), delivery)
            context._metrics.end_batch()
            context._metrics.commit()
            heard.call("on_batch_end", context)
            report(done)
            yield done
    if not done:
        raise ValueError(
            f"The {context.mode!r} stream gave no samples, so there is nothing to evaluate. A generator can "
            "be read only once: pass an object whose __iter__ starts anew."
        )


def _finish(setup: Setup, context: Context) -> dict[str, Any]:
    context._metrics.complete()
    refuse_missing_values(setup.loaders[context.mode], context)
    # The script may have changed the checkpoint's weights, so their result belongs to no step of the run.
    setup.reporter.finished(context, logged=not setup.run.catching_up)
    setup.reporter.collect_stages()
    setup.call("on_evaluate_end", context)
    return context.metrics


def _undo_callbacks(setup: Setup, layout: Layout) -> Callable[[], None]:
    """A function that takes back what callbacks did in an unfinished validation, which a resume repeats."""
    states = [
        (callback, copy_to_host(callback.state_dict()))
        for callback in stateful_callbacks(setup.callbacks).values()
        if any(overrides(callback, hook) for hook in _EARLY_HOOKS)
    ]
    # Such a callback may swap in other weights, a moving average for one, until on_evaluate_end.
    may_swap = any(overrides(callback, "on_evaluate_begin") for callback in setup.callbacks)
    weights = copy_to_host(layout.module_state()) if may_swap else None

    def undo() -> None:
        for callback, state in states:
            callback.load_state_dict(state)
        if weights is not None:
            layout.load_module_state(weights)

    return undo


def copy_to_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) in (list, tuple):
        return type(value)(map(copy_to_host, value))
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = copy_to_host(item)
        return copied
    return copy.deepcopy(value)
