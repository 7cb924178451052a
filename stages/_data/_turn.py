"""The turn that the user's code takes, so that no two of its calls overlap in this process."""

import os
import threading
from contextlib import AbstractContextManager

_lock = threading.RLock()


def turn() -> AbstractContextManager[object]:
    return _lock


def is_thread_safe(thing: object) -> bool:
    return getattr(thing, "thread_safe", False) is True


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_parent)
