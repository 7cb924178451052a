"""Forking a worker, and undoing what it would otherwise share with its parent."""

import ctypes
import faulthandler
import fcntl
import gc
import io
import os
import select
import signal
import socket
import stat
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import torch

#: These ask the trainer to finish its step and save, for which it needs its workers.
_IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
#: glibc's M_TRIM_THRESHOLD and M_MMAP_MAX.
_MALLOC = {-1: 256 * 2**20, -4: 0}
_DESCRIPTORS = Path("/proc/self/fd")
#: In a worker, this watches the socket that has taken the place of all those inherited.
_dead_ends: list["select.poll"] = []


def can_fork() -> bool:
    return sys.platform == "linux" and _DESCRIPTORS.is_dir()


class Child:
    """A fork of the calling thread that runs `work`. The descriptors that it `keeps` stay as they are."""

    def __init__(self, work: Callable[[], None], keeps: Collection[int]) -> None:
        #: As `subprocess` has it: negative for a signal.
        self.returncode: int | None = None
        self._lock = threading.Lock()
        parent, on_main_thread = os.getpid(), threading.current_thread() is threading.main_thread()
        _flush()
        positions = _positions()
        # The mask is inherited, and protects the child until it has its handlers.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)
        try:
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of other threads
                self.pid = os.fork()
            if not self.pid:
                _live(lambda: _settle_in(parent, on_main_thread, positions, keeps), work)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def wait(self, seconds: float = 0.0) -> int | None:
        """Its `returncode`, if it ends within that time."""
        deadline, pause = time.monotonic() + seconds, 0.0005
        while True:
            with self._lock:
                try:
                    if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                        self.returncode = os.waitstatus_to_exitcode(ended[1])
                except ChildProcessError:  # the script has reaped it, or ignores SIGCHLD
                    self.returncode = 0
            if self.returncode is not None or time.monotonic() >= deadline:
                return self.returncode
            time.sleep(pause := min(2 * pause, 0.004))

    def kill(self) -> None:
        with self._lock, suppress(ProcessLookupError):
            if self.returncode is None:
                os.kill(self.pid, signal.SIGKILL)

    def private_bytes(self) -> int:
        """The memory that it no longer shares with its parent."""
        with suppress(OSError):
            lines = Path(f"/proc/{self.pid}/smaps_rollup").read_text().splitlines()
            return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty"))
        return 0


def _live(*steps: Callable[[], None]) -> None:
    """The parent's frames and exit hooks must never run here."""
    code = 1
    try:
        # What the parent has dropped is its own to finalize, and a collection would copy every page.
        gc.freeze()
        for step in steps:
            step()
        if util := sys.modules.get("multiprocessing.util"):  # its queues send what they still hold
            util._run_finalizers()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _flush()
        os._exit(code)


def _settle_in(parent: int, on_main_thread: bool, positions: dict[int, int], keeps: Collection[int]) -> None:
    libc = ctypes.CDLL(None)
    # Each sample's memory would go back to the system, and come again as fresh pages.
    for option, value in _MALLOC.items() if hasattr(libc, "mallopt") else ():
        libc.mallopt(option, value)
    if on_main_thread:  # the kernel sends this when the forking thread ends
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    else:
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    for number in _IGNORED:
        # SIG_IGN would pass to the programs that a dataset starts, which it then could not terminate.
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED)
    _part_descriptors(positions, keeps)
    faulthandler.enable(2)
    if isinstance(sys.stdout, io.TextIOWrapper):  # or a batch job's log would lack a worker's last words
        sys.stdout.reconfigure(line_buffering=True)
    # OpenMP's threads have stayed behind, and a second one would be waited for in vain.
    torch.set_num_threads(1)
    torch.set_num_threads = lambda count: None  # type: ignore[assignment]
    if util := sys.modules.get("multiprocessing.util"):  # its queues and proxies mend themselves
        util._finalizer_registry.clear()
        util._run_after_forkers()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _open_descriptors() -> list[int]:
    return [number for name in os.listdir(_DESCRIPTORS) if (number := int(name)) > 2]  # noqa: PTH208


def is_open_for_writing(path: str) -> bool:
    for number in _open_descriptors():
        with suppress(OSError):
            if (_DESCRIPTORS / str(number)).samefile(path) and fcntl.fcntl(
                number, fcntl.F_GETFL
            ) & os.O_ACCMODE:
                return True
    return False


def _positions() -> dict[int, int]:
    """Taken before the fork, since the parent may read on while its child starts."""
    positions = {}
    for number in _open_descriptors():
        with suppress(OSError):
            positions[number] = os.lseek(number, 0, os.SEEK_CUR)
    return positions


def _part_descriptors(positions: dict[int, int], keeps: Collection[int]) -> None:
    """Open each readable file anew. Connections fail from here on, rather than mix up their replies."""
    useless = _dead_end()
    for number in set(_open_descriptors()) - {*keeps, useless}:
        with suppress(OSError):
            mode, flags = os.fstat(number).st_mode, fcntl.fcntl(number, fcntl.F_GETFL)
            if stat.S_ISSOCK(mode):
                os.dup2(useless, number, inheritable=False)
            elif stat.S_ISREG(mode) and number in positions and not flags & os.O_WRONLY:
                own = os.open(_DESCRIPTORS / str(number), flags & (os.O_ACCMODE | os.O_DIRECT | os.O_APPEND))
                os.lseek(own, positions[number], os.SEEK_SET)
                os.dup2(own, number, inheritable=False)
                os.close(own)


def _dead_end() -> int:
    """A socket whose peer has left a message unread has an error pending, which its first use takes away."""
    ours, peer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with peer:
        ours.send(b"\0")
    _dead_ends[:] = [watch := select.poll()]
    watch.register(ours, select.POLLERR)
    if not used_a_connection():
        return ours.detach()
    _dead_ends.clear()  # a sandbox's kernel may keep no such error
    ours.close()
    return os.open("/", os.O_PATH)


def used_a_connection() -> bool:
    """Whether this worker has tried one of its parent's, also if it has swallowed the error."""
    return any(not events & select.POLLERR for watch in _dead_ends for _, events in watch.poll(0))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
