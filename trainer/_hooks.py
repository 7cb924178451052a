"""What the callbacks define: which hooks, and which have state."""

from collections import Counter
from collections.abc import Sequence

from ._callback import Callback


def overrides(callback: Callback, method: str) -> bool:
    """In its class, or on itself."""
    return method in vars(callback) or getattr(type(callback), method) is not getattr(Callback, method)


def hooks_in_use(callbacks: Sequence[Callback]) -> list[str]:
    hooks = (name for name in vars(Callback) if name.startswith("on_"))
    return [hook for hook in hooks if any(overrides(each, hook) for each in callbacks)]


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


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"{callback!r} is not a callback. Pass instances of subclasses of Callback.")
        if overrides(callback, "state_dict") and not overrides(callback, "load_state_dict"):
            raise TypeError(
                f"{type(callback).__name__} has a state_dict but no load_state_dict, so a resumed run would "
                "lose its state. Define both."
            )
