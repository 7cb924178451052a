"""Threads that are still in a call when the program ends.

Before 3.14, Python ends a daemon thread that then asks for the GIL by unwinding its stack. In C++ code, such
as TensorStore's or torch's, that calls `std::terminate`, and the process aborts in place of giving its
status. No wait is long enough for a read that hangs, so such a thread is put to sleep, as 3.14 does.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress

from ._measuring._probe import StageThread

#: Should the main thread itself call `std::terminate` from now on, the process still ends.
_LAST_SECONDS = 300


def let_stragglers_sleep() -> None:
    if sys.version_info >= (3, 14) or not any(isinstance(x, StageThread) for x in threading.enumerate()):
        return
    with suppress(OSError):  # No such code is loaded.
        set_terminate = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_LAST_SECONDS)
