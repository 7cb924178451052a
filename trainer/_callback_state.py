"""The callbacks that have state, under names that stay the same from launch to launch."""

from collections import Counter
from collections.abc import Sequence

from ._callback import Callback


def overrides(callback: Callback, method: str) -> bool:
    return getattr(type(callback), method) is not getattr(Callback, method)


def hooks_in_use(callbacks: Sequence[Callback]) -> list[str]:
    """The hooks that any callback defines, in its class or on itself."""
    return [
        hook
        for hook in vars(Callback)
        if hook.startswith("on_") and any(overrides(each, hook) or hook in vars(each) for each in callbacks)
    ]


def stateful_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Callbacks without state are left out, so that they may come and go between launches."""
    named = {}
    seen: Counter[str] = Counter()
    for callback in callbacks:
        if not overrides(callback, "state_dict"):
            continue
        kind = type(callback).__name__
        seen[kind] += 1
        named[kind if seen[kind] == 1 else f"{kind} #{seen[kind]}"] = callback
    return named


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"{callback!r} is not a callback. Pass instances of subclasses of Callback.")
        if overrides(callback, "state_dict") and not overrides(callback, "load_state_dict"):
            raise TypeError(
                f"{type(callback).__name__} has a state_dict but no load_state_dict, so a resumed run would "
                "lose its state. Define both."
            )
