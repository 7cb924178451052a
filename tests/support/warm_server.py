"""Keeps torch imported, and forks a process for each call of `warm_python.py`. It ends with its stdin.

The forked process takes over the caller's files, environment and folder, and leaves through the interpreter's
ordinary exit. So it is a real rank with real signals, which only starts sooner.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

#: What many jobs would import. The first optimizer imports `torch._dynamo`.
PRELOADED = (
    "headrace.trainer",
    "numpy.ma",
    "pytest",
    "tensorstore",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.launcher.api",
    "unittest.mock",
    "zarr",
)


def preload():
    sys.modules["triton"] = None  # at the exit, it would report its frozen objects as leaks
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a collection would copy every page
    gc.enable()


def serve(descriptor):
    """Returns only in a forked process, with that process's arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            caller, _ = listener.accept()
            if os.fork() == 0:
                break
            caller.close()
        else:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, files, *_ = socket.recv_fds(caller, 2**20, 64)
    if child := os.fork():
        for file in files:
            os.close(file)
        supervise(child, caller)
    caller.close()
    return become(json.loads(message), files)


def supervise(child, caller):
    """Pass the caller's signals on, kill the child if the caller dies, and tell the caller how it ended."""

    def relay():
        with suppress(OSError):
            while number := caller.recv(1):
                os.killpg(child, number[0])
            os.killpg(child, signal.SIGKILL)

    os.setpgid(child, child)
    threading.Thread(target=relay, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(OSError):
        caller.send(str(status).encode())
    os._exit(0)


def become(call, files):
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD, 512) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(moved, call["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(call["folder"])
    os.environ.clear()
    os.environ.update(call["environment"])
    if "OMP_NUM_THREADS" in os.environ:  # torch read it before the fork
        sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    return call["arguments"]


preload()
sys.argv = serve(int(sys.argv[1]))
if sys.argv[0] == "-m":
    sys.path[0] = str(Path.cwd())
    del sys.argv[0]
    runpy._run_module_as_main(sys.argv[0])
else:
    inline = sys.argv[0] == "-c"
    source = sys.argv.pop(1) if inline else Path(sys.argv[0]).read_bytes()
    sys.path[0] = "" if inline else str(Path(sys.argv[0]).resolve().parent)
    # The name keeps this module's globals alive.
    this_module, sys.modules["__main__"] = sys.modules["__main__"], type(sys)("__main__")
    sys.modules["__main__"].__file__ = sys.argv[0]
    exec(compile(source, sys.argv[0], "exec"), vars(sys.modules["__main__"]))
