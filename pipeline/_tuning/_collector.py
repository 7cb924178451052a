"""Keeping the garbage collector from mistaking calls in flight for a growing heap.

It runs whenever 700 more objects are alive than before (2,000 from Python 3.13), as they are with each wave
of some hundred calls. Their objects then count as long-lived, and full collections follow that take a third
of the time and free nothing. So while that many may be under way, its first threshold is raised above a wave.
"""

import gc
import threading

#: The objects that a call in flight keeps alive, with some to spare.
_OBJECTS_PER_CALL = 32
_MANY_CALLS = 256

_lock = threading.RLock()
_calls: dict[object, int] = {}
#: The threshold that was found, and the one that was set in its place.
_found = _set = -1


def expect_calls(owner: object, calls: int) -> None:
    """Say how many calls `owner` may have under way from now on. It must end with 0."""
    global _found, _set
    with _lock:
        if calls >= _MANY_CALLS:
            _calls[owner] = calls
        elif _calls.pop(owner, None) is None:
            return
        first, *others = gc.get_threshold()
        if first != _set:  # the user's own
            _found = first
        # A threshold of 0 means that collecting is turned off.
        _set = _found and max(_found, _OBJECTS_PER_CALL * sum(_calls.values()))
        gc.set_threshold(_set, *others)
        if not _calls:
            _set = -1
