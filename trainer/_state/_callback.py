"""Hooks into training and evaluation, and calling them."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from inspect import getattr_static
from pathlib import Path
from typing import Any

from ...store import world
from ...store._internal import waiting
from ._context import Context, TrainerCalls

logger = logging.getLogger("headrace.trainer")


class Callback:
    """Override the hooks that you need. They run on the caller's thread, in the order of `callbacks`."""

    def on_train_begin(self, context: Context) -> None:
        """A call of `train` has work to do. On a resume, `load_state_dict` has already run."""

    def on_train_end(self, context: Context) -> None:
        """A limit was reached or `stop` was called; the last save follows. Not after a signal or error."""

    def on_epoch_begin(self, context: Context) -> None:
        """Before an epoch's first batch. It does not run again when training goes on mid-epoch."""

    def on_epoch_end(self, context: Context) -> None:
        """After an epoch, its validation and its scheduler step. `context.epoch` counts this epoch."""

    def on_batch_begin(self, context: Context) -> None:
        """Before each batch, in every mode."""

    def on_backward_end(self, context: Context) -> None:
        """Before each optimizer step, when the gradients are complete."""

    def on_batch_end(self, context: Context) -> None:
        """After each batch in every mode, and after the optimizer step that it completes."""

    def on_evaluate_begin(self, context: Context) -> None:
        """Before a validation or an evaluation."""

    def on_evaluate_end(self, context: Context) -> None:
        """After a validation or an evaluation, with its result in `context.metrics`."""

    def _join_trainer(self, run_dir: Path | None, callbacks: Sequence["Callback"]) -> None:
        """A trainer is being made with this among its `callbacks`. Raising prevents it."""

    def _before_save(self, context: Context) -> None:
        """On all ranks, before a checkpoint is taken. Raising prevents it."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep of this callback: tensors, arrays, numbers and text, in lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. Tensors arrive on the CPU."""


_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class Hooks:
    """A trainer's callbacks."""

    def __init__(self, trainer: TrainerCalls, callbacks: Iterable[Callback]) -> None:
        self.trainer = trainer
        self.callbacks = _checked(callbacks)

    def join(self, run_dir: Path | None) -> None:
        for callback in self.callbacks:
            callback._join_trainer(run_dir, self.callbacks)

    def call(self, hook: str, context: Context) -> None:
        context.trainer = self.trainer
        for callback in self.callbacks:
            method = getattr(callback, hook)
            if getattr(method, "__func__", None) is not getattr(Callback, hook):
                with waiting("callbacks", f"{type(callback).__name__}.{hook}"):
                    method(context)

    @waiting("checkpoints")
    def before_save(self, context: Context) -> None:
        self.call("_before_save", context)

    def in_use(self) -> list[str]:
        return [hook for hook in _HOOKS if self.has(hook)]

    def has(self, *hooks: str) -> bool:
        return any(overrides(callback, hook) for callback in self.callbacks for hook in hooks)

    @property
    def see_batches(self) -> bool:
        """Whether any runs between two batches of a pass, where it may read the metrics."""
        return self.has("on_batch_begin", "on_backward_end", "on_batch_end")

    def stateful(self) -> dict[str, Callback]:
        """Under names that are the same in each launch. Those without state may come and go."""
        named = {}
        seen: Counter[str] = Counter()
        for callback in self.callbacks:
            if overrides(callback, "state_dict"):
                kind = type(callback).__name__
                seen[kind] += 1
                named[kind if seen[kind] == 1 else f"{kind} #{seen[kind]}"] = callback
        return named


def overrides(callback: Callback, method: str) -> bool:
    """In its class, or on itself."""
    return method in vars(callback) or getattr(type(callback), method) is not getattr(Callback, method)


def _checked(given: Iterable[Callback]) -> tuple[Callback, ...]:
    if isinstance(given, Callback):
        raise TypeError(f"callbacks is one {type(given).__name__}. Write callbacks=[...], even for one.")
    callbacks = tuple(given)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"{callback!r} is not a callback. Pass instances of subclasses of Callback.")
        if overrides(callback, "state_dict") and not overrides(callback, "load_state_dict"):
            raise TypeError(
                f"{type(callback).__name__} has a state_dict but no load_state_dict, so a resumed run would "
                "lose its state. Define both."
            )
        _warn_of_unknown_hooks(callback)
    return callbacks


def _warn_of_unknown_hooks(callback: Callback) -> None:
    """Not an error, since the callback may call such a method itself."""
    names = (name for name in dir(callback) if name.startswith("on_") and name not in _HOOKS)
    unknown = [name for name in names if callable(getattr_static(callback, name, None))]
    if unknown and world().rank == 0:
        logger.warning(
            "%s has %s, which the trainer never calls. The hooks are %s.",
            type(callback).__name__,
            " and ".join(unknown),
            ", ".join(_HOOKS),
        )
