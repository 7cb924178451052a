"""One job at a time in a run folder."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger("headrace.trainer")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The kernel frees it when the process dies, so the file is never removed."""
    with (folder / ".lock").open("a") as file:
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
        yield
