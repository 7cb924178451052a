"""What a fork would get wrong of the things that the user's code reaches, and what can be done about it."""

import io
import multiprocessing.connection
import multiprocessing.pool
import multiprocessing.queues
import queue
import shelve
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ._fork import is_open_for_writing
from ._reach import Reach

#: Libraries that hold their connections below Python.
_CLIENTS = {
    "psycopg2",
    "psycopg",
    "MySQLdb",
    "pyodbc",
    "oracledb",
    "duckdb",
    "_duckdb",
    "grpc",
    "zmq",
    "pycurl",
}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_SECONDS_FOR_A_LOCK = 2.0


def obstacle_in(reach: Reach) -> str | None:
    """Why a forked copy would be wrong, to follow "since"."""
    queues = [path for path, value in reach.found if issubclass(type(value), multiprocessing.queues.Queue)]
    if len(queues) > 1:
        return f"{queues[0]} and {queues[1]} may carry requests and replies, which workers would mix up"
    return next((f"{path} is {what}" for path, value in reach.found if (what := _unforkable(value))), None)


def _unforkable(value: Any) -> str | None:
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    is_socket = issubclass(kind, socket.socket) and value.fileno() >= 0
    if is_socket or library in _CLIENTS or issubclass(kind, multiprocessing.connection.Connection):
        return "a connection, which processes cannot share"
    if issubclass(kind, Executor | multiprocessing.pool.Pool) or (
        issubclass(kind, threading.Thread) and value.is_alive()
    ):
        return "a thread or a pool, which a fork leaves behind"
    if issubclass(kind, queue.Queue | queue.SimpleQueue):
        return "a queue, whose other end a fork leaves behind"
    if issubclass(kind, subprocess.Popen) and value.returncode is None:
        return "a running program, whose pipes processes cannot share"
    if library == "tensorstore":
        return "TensorStore's, which refuses to run after a fork"
    with suppress(Exception):  # each library has an error of its own for what is closed
        if kind.__name__ == "Environment" and hasattr(kind, "begin") and value.flags()["lock"]:
            return "an LMDB environment without lock=False, whose readers a fork would use up"
        if _is_written(value, library):
            return "a file that is open for writing"
    return None


def _is_written(value: Any, library: str) -> bool:
    if issubclass(type(value), io.IOBase):
        return _is_writable_file(value) and "a" not in str(getattr(value, "mode", ""))
    if library == "h5py":
        return bool(value.file.mode != "r")
    if library == "netCDF4":
        return is_open_for_writing((value if hasattr(type(value), "filepath") else value.group()).filepath())
    return issubclass(type(value), shelve.Shelf) or library in ("dbm", "_dbm", "_gdbm")


def _is_writable_file(value: Any) -> bool:
    with suppress(OSError, ValueError):  # closed, or in memory
        own = issubclass(type(value), io.IOBase) and value not in (sys.stdout, sys.stderr)
        return own and value.fileno() > 2 and value.writable()
    return False


def flush_logs(reach: Reach) -> None:
    """Before a fork, or lines would be written twice; and before a worker ends, or they would be lost."""
    for file in filter(_is_writable_file, reach.objects):
        file.flush()


@contextmanager
def locks_held(reach: Reach) -> Iterator[tuple[ExitStack, str | None]]:
    """Around a fork, so that the child, which closes the stack, has no lock that a thread left behind holds.

    The text is an obstacle.
    """
    with ExitStack() as stack:
        for path, value in reach.found:
            if type(value) in _LOCKS:
                if not value.acquire(timeout=_SECONDS_FOR_A_LOCK):
                    yield stack, f"{path} is a lock that stays held"
                    return
                stack.callback(value.release)
        yield stack, None
