"""Seeing what another host has just made, on a file system that remembers failed look-ups."""

import os
import time
from contextlib import suppress
from pathlib import Path

from .._mounts import mount_of

_CACHING = ("nfs", "cifs", "smb", "fuse")
#: By default, NFS trusts what it knows of a folder for up to 60 s.
_PATIENCE_SECONDS = 65.0


def appears(path: Path) -> bool:
    """Whether `path`, which another host has made by now, is there on this one."""
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.05
    while not path.exists():
        # Opening a folder makes NFS ask the server about it, unless it is mounted with `nocto`.
        for folder in reversed(path.parents):
            with suppress(OSError):
                os.scandir(folder).close()
        if path.exists():
            break
        if not mount_of(path)[1].startswith(_CACHING) or time.monotonic() > deadline:
            return False
        time.sleep(pause := min(2 * pause, 2.0))
    return True
