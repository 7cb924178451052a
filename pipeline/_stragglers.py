"""Threads that are still in a call when the program ends.

Before 3.14, Python ends a daemon thread that then asks for the GIL by unwinding its stack. In C++ code, such
as TensorStore's or torch's, that calls `std::terminate`, and the process aborts in place of giving its
status. No wait is long enough for a read that hangs, so such a thread is put to sleep, as 3.14 does.
"""

import atexit
import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

from ._measuring._probe import StageThread

#: Should the main thread itself call `std::terminate` from now on, the process still ends.
_LAST_SECONDS = 300


class _AfterExitHooks:
    """`atexit` lets go of its hooks once all have run. So no other library's hook runs against the alarm."""

    #: A child of `multiprocessing` lets go of them as it starts.
    is_ending = False

    def note_end(self) -> None:
        self.is_ending = True

    def __del__(self) -> None:
        if self.is_ending:
            _put_to_sleep()


def let_stragglers_sleep() -> None:
    """Arrange it for the program's end."""
    atexit.register(_AfterExitHooks().note_end)


def _put_to_sleep() -> None:
    if sys.version_info >= (3, 14) or not any(isinstance(x, StageThread) for x in threading.enumerate()):
        return
    with suppress(OSError):  # No such code is loaded.
        set_terminate = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LAST_SECONDS)
