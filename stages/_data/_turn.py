"""The turn that the user's code takes, so that no two of its calls overlap in this process."""

from contextlib import AbstractContextManager, nullcontext

from ...pipeline._internal import Turn

_FREE = nullcontext()


def turn(owner: object = None) -> AbstractContextManager[object]:
    """Goes around a call on `owner`, which waits for no other if it says that it is thread-safe."""
    return _FREE if is_thread_safe(owner) else Turn(owner)


def is_thread_safe(thing: object) -> bool:
    return getattr(thing, "thread_safe", False) is True
