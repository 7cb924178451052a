"""A limit on the runs that wait between two epochs with the next one prefetched.

A run keeps its reader and transforms alive. If those refer to the loader, the garbage collector cannot tell
that the loader has been dropped, and the run's threads and batches would stay for good.
"""

import threading
import weakref

from ...pipeline._internal import Handoff

MOST_PARKED = 16

# Reentrant, since the garbage collector may end a loop at any moment.
_lock = threading.RLock()
#: The longest waiting first.
_parked: weakref.WeakKeyDictionary[Handoff, None] = weakref.WeakKeyDictionary()
_stopped: weakref.WeakSet[Handoff] = weakref.WeakSet()


def park(handoff: Handoff) -> None:
    """Let a run wait. It must be one whose batches can be made again."""
    with _lock:
        _parked[handoff] = None
        waiting = [each for reference in _parked.keyrefs() if (each := reference()) and each.alive]
        for oldest in waiting[:-MOST_PARKED]:
            _parked.pop(oldest, None)
            _stopped.add(oldest)
            oldest.cancel()


def unpark(handoff: Handoff) -> bool:
    """Take a run back. False if it has been stopped to make room."""
    with _lock:
        _parked.pop(handoff, None)
        return handoff not in _stopped
