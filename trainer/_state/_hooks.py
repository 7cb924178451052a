"""What the callbacks define: which hooks, and which have state."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from inspect import getattr_static

from ...store import world
from ._callback import Callback

logger = logging.getLogger("headrace.trainer")

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def overrides(callback: Callback, method: str) -> bool:
    """In its class, or on itself."""
    return method in vars(callback) or getattr(type(callback), method) is not getattr(Callback, method)


def hooks_in_use(callbacks: Sequence[Callback]) -> list[str]:
    return [hook for hook in _HOOKS if any(overrides(each, hook) for each in callbacks)]


def stateful_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Under names that are the same in each launch. Those without state may come and go."""
    named = {}
    seen: Counter[str] = Counter()
    for callback in callbacks:
        if not overrides(callback, "state_dict"):
            continue
        kind = type(callback).__name__
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind} #{seen[kind]}"] = callback
    return named


def checked_callbacks(given: Iterable[Callback]) -> tuple[Callback, ...]:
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
