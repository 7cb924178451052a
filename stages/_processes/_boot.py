"""What a worker process runs first. It has only the standard library until it has set `sys.path`."""

import ctypes
import faulthandler
import gc
import importlib
import io
import json
import os
import signal
import sys

#: These ask the trainer to finish its step and save, for which it needs its workers.
IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1


def _main(parent: int, package: str, path: list[str], descriptors: list[int]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        return
    for number in IGNORED:
        # SIG_IGN would pass to the programs that a dataset starts, which it then could not terminate.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED)
    faulthandler.enable()
    if isinstance(sys.stdout, io.TextIOWrapper):  # or a batch job's log would lack a worker's last words
        sys.stdout.reconfigure(line_buffering=True)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    sys.path[:] = path
    # Importing torch makes a great many objects and no garbage.
    gc.disable()
    serve = importlib.import_module(f"{package}._serve").serve
    gc.freeze()
    gc.enable()
    serve(*descriptors)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
