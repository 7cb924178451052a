"""Taking a run folder: one job at a time, and only after a look at it, since it may be a stranger's.

There are two locks. `flock` holds `.lock`, which is all that release 0.1.0 looks at, but on GPFS that counts
only within a host. `fcntl` holds `.lock-hosts`, across them. On NFS, both on one file could block each other.
"""

import errno
import fcntl
import logging
import os
import re
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from ...store._internal import explained, make_folder

logger = logging.getLogger("headrace.trainer")

_open_locks: set[FileIO] = set()

#: What a trainer reads or writes, with the drafts of each. Whatever else the user keeps there is left alone.
_OWN = re.compile(
    r"\.lock(-gate|-hosts)?|\..*\.partial|(metrics(\.earlier)?|stages(\.1)?|tournament)\.jsonl"
    r"|(status|trace|trainers|standings)\.json|checkpoints|adoptions|best|tensorboard|trainer-[0-9]+",
    re.IGNORECASE,
)
#: The reader checks what is inside a checkpoint, and each trainer its own folder.
_NOT_ENTERED = re.compile(r"step-[0-9_]+\.(zarr|partial|removed|damaged(-[0-9]+)?)|trainer-[0-9]+")
_IN_CHECKPOINTS = re.compile(r"step-.*|\..*", re.IGNORECASE)
_HARMLESS_BYTES = 64 << 20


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
    path, across_hosts = folder / ".lock", folder / ".lock-hosts"

    def take() -> FileIO:
        stack.enter_context(_holding(across_hosts, _lock_across_hosts, how))
        return stack.enter_context(_holding(path, fcntl.flock, how))

    try:
        # The gate makes one step of taking the lock and signing it, so a signature is always the holder's.
        with _holding(folder / ".lock-gate", _lock_across_hosts, fcntl.LOCK_EX):
            try:
                file = take()
            except BlockingIOError:
                if not _holder_has_died(path):
                    raise
                # Its locks live on in a child that C code forked, unseen by Python's hook.
                across_hosts.unlink()
                path.unlink()
                file = take()
            file.truncate(0)
            if how & fcntl.LOCK_EX:  # one sharer's death says nothing of the others
                with suppress(OSError):  # an unsigned lock holds too, but is never taken over
                    file.write(f"{os.getpid()} {_process_table()}\n".encode())
    except BlockingIOError:
        raise RuntimeError(
            f"The run folder {folder} is in use by another trainer, and two would overwrite each other's "
            "checkpoints and logs. Wait for that one, stop it, or choose another run folder."
        ) from None


def _lock_across_hosts(file: FileIO, how: int) -> None:
    """As `flock`, with the kind of `fcntl` lock that belongs to an open file, where there is one.

    The classic kind belongs to the process, which would lose it by closing any copy of the file, as a
    callback does that backs up the run folder.
    """
    if hasattr(fcntl, "F_OFD_SETLK"):
        kinds = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_UN: fcntl.F_UNLCK}
        # A `struct flock` begins with its type, and zeros for the rest mean the whole file.
        request = struct.pack("h62x", kinds[how & ~fcntl.LOCK_NB])
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK if how & fcntl.LOCK_NB else fcntl.F_OFD_SETLKW, request)
            return
        except OSError as error:
            if error.errno == errno.EACCES:  # POSIX allows it in place of EAGAIN
                raise BlockingIOError from None
            if error.errno != errno.EINVAL:  # a kernel without that kind
                raise
    fcntl.flock(file, how)


@contextmanager
def _holding(path: Path, lock: Callable[[FileIO, int], None], how: int) -> Iterator[FileIO]:
    with FileIO(path, "a+") as file:
        try:
            lock(file, how)
        except BlockingIOError:
            raise
        except OSError as error:
            # Lustre mounted without its flock option, for one.
            if path.name == ".lock-hosts":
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
                    lock(file, fcntl.LOCK_UN)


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


def check_own_files(folder: Path) -> None:
    """Refuse what would send a write elsewhere, block a read for ever, or fill the memory."""
    waiting = [path for path in _children(folder) if _OWN.fullmatch(path.name)]
    while waiting:
        path = waiting.pop()
        with suppress(FileNotFoundError):  # a draft that another rank has just renamed
            status = path.lstat()
            if fault := _fault(path, status):
                raise ValueError(f"{str(path)!r} {fault}")
            if stat.S_ISDIR(status.st_mode) and not (
                _NOT_ENTERED.fullmatch(path.name) and (path.parent == folder or path.suffix)
            ):
                waiting += [child for child in _children(path) if _is_used(child, folder)]


def _is_used(path: Path, folder: Path) -> bool:
    """Beside the checkpoints, users keep links such as `latest`."""
    return path.parent != folder / "checkpoints" or bool(_IN_CHECKPOINTS.fullmatch(path.name))


def _children(folder: Path) -> Iterator[Path]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        yield from folder.iterdir()


def _fault(path: Path, status: os.stat_result) -> str | None:
    if stat.S_ISLNK(status.st_mode):
        return (
            "is a link, through which the run would write outside its folder. Move what it points to into "
            "its place. To keep a run on another disk, such as scratch, move the whole run folder there, and "
            "pass its new path or a link to it."
        )
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return "is a pipe, a socket or a device, on which the run could wait for ever. Remove it."
    if stat.S_ISREG(status.st_mode) and status.st_size > _HARMLESS_BYTES:
        with path.open("rb", buffering=0) as file:
            if ".json" in path.suffix and os.lseek(file.fileno(), 0, os.SEEK_HOLE) < status.st_size:
                return f"claims {status.st_size:,} bytes but has holes, so no run wrote it. Remove it."
    return None
