"""One job at a time in a run folder."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from ...store._internal import explained, make_folder

logger = logging.getLogger("headrace.trainer")

_open_locks: set[FileIO] = set()


def _close_inherited() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent has died."""
    while _open_locks:
        _open_locks.pop().close()


os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def locked(folder: Path, *, shared: bool = False) -> Iterator[None]:
    """Make the folder and hold its lock, which the kernel frees when the process dies."""
    with ExitStack() as stack:
        with explained(f"preparing to write in {folder}", "What it holds is intact."):
            make_folder(folder)
            _acquire(folder, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, stack)
        yield


def _acquire(folder: Path, how: int, stack: ExitStack) -> None:
    path = folder / ".lock"
    try:
        # The gate makes one step of taking the lock and signing it, so a signature is always the holder's.
        with _flocked(folder / ".lock-gate", fcntl.LOCK_EX):
            try:
                file = stack.enter_context(_flocked(path, how))
            except BlockingIOError:
                if not _holder_has_died(path):
                    raise
                path.unlink()  # its lock lives on in a child that C code forked, unseen by Python's hook
                file = stack.enter_context(_flocked(path, how))
            file.truncate(0)
            if how & fcntl.LOCK_EX:  # one sharer's death says nothing of the others
                with suppress(OSError):  # an unsigned lock holds too, but is never taken over
                    file.write(f"{os.getpid()} {_process_table()}\n".encode())
    except BlockingIOError:
        raise RuntimeError(
            f"The run folder {folder} is in use by another trainer, and two would overwrite each other's "
            "checkpoints and logs. Wait for that one, stop it, or choose another run folder."
        ) from None


@contextmanager
def _flocked(path: Path, how: int) -> Iterator[FileIO]:
    with FileIO(path, "a+") as file:
        try:
            fcntl.flock(file, how)
        except BlockingIOError:
            raise
        except OSError as error:
            # Lustre mounted without its flock option, for one.
            if path.name == ".lock":
                logger.warning(
                    "%s cannot be locked (%s). Make sure that no other job uses it.", path.parent, error
                )
        _open_locks.add(file)
        try:
            yield file
        finally:
            _open_locks.discard(file)
            # Closing is not enough while a child that C code has forked still has the file.
            if not file.closed:
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)


def _process_table() -> str:
    """Tells this kernel and container from those in which a process id means something else."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


def _holder_has_died(path: Path) -> bool:
    """False where that cannot be told, as from another host."""
    with suppress(OSError, ValueError):
        process, table = path.read_text().split(" ", 1)
        if table == f"{_process_table()}\n":
            try:
                os.kill(int(process), 0)
            except ProcessLookupError:
                return True
    return False
