"""One job at a time in a run folder."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

logger = logging.getLogger("headrace.trainer")

_open_locks: set[FileIO] = set()


def _close_inherited() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent has died."""
    while _open_locks:
        _open_locks.pop().close()


os.register_at_fork(after_in_child=_close_inherited)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The kernel frees it when the process dies, so the file is never removed."""
    with FileIO(folder / ".lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"The run folder {folder} is in use by another trainer, and two would overwrite each other's "
                "checkpoints and logs. Wait for that one, stop it, or choose another run folder."
            ) from None
        except OSError as error:
            # Lustre mounted without its flock option, for one.
            logger.warning("%s cannot be locked (%s). Make sure that no other job uses it.", folder, error)
        _open_locks.add(file)
        try:
            yield
        finally:
            _open_locks.discard(file)
            # Closing is not enough while a child that C code has forked still has the file.
            if not file.closed:
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_UN)
