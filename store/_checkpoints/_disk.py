"""What every writer of a run's files needs: folders that outlast a crash, and errors that name the remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._format import sync_folder

_REMEDIES = {
    errno.ENOSPC: "The disk is full: free some space",
    errno.EDQUOT: "The disk quota is used up: free some space",
    errno.EFBIG: "Files may not be that large: raise the limit (ulimit -f) or use another disk",
    errno.EROFS: "The file system is read-only: use a folder that can be written",
    errno.EACCES: "The folder is read-only to this user: change its permissions or use another",
}


@contextmanager
def explained(doing: str, outcome: str) -> Iterator[None]:
    """A failed write gives neither its file nor what it was for, so this adds both."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the folder and its disk")
        raise OSError(
            error.errno, f"{doing} failed: {error.strerror or error}. {remedy}. {outcome}"
        ) from error


def make_folder(folder: Path) -> None:
    for missing in reversed([path for path in (folder, *folder.parents) if not path.is_dir()]):
        missing.mkdir(exist_ok=True)
        sync_folder(missing.parent)
